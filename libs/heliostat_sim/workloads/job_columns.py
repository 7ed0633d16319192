"""What each column of a job list means."""

from collections.abc import Iterator
from typing import NamedTuple

from heliostat.config.fields import MAX_NAME_CHARS, MAX_RESOURCES
from heliostat.config.parsing.document import did_you_mean
from heliostat.config.resource_mistakes import predefined_name
from heliostat.model.resources import ACCELERATOR_PREFIX, BYTE_RESOURCES, DEVICE_RESOURCES
from heliostat_sim.workloads.csv_table import CsvTable

REQUIRED = ("at_s", "runs_s")
FIELDS = (*REQUIRED, "kind", "bundles", "id", "after")
# How alike a name must be to a field's to count as a misspelling of it.
_LIKENESS = 0.75


class Columns(NamedTuple):
    """Each value is the index of a column."""

    fields: dict[str, int]
    resources: dict[str, int]
    unnamed: list[int]


def read_columns(table: CsvTable) -> Columns:
    columns, line = Columns({}, {}, []), table.header_line
    absent = set(FIELDS) - {name.casefold() for name in table.header}
    if len(table.header) > MAX_RESOURCES:
        cause = f"it has {len(table.header):,} columns; the limit is {MAX_RESOURCES}"
        raise table.error(line, None, cause)
    for index, name in enumerate(table.header):
        if not name:
            columns.unnamed.append(index)
            continue
        if name.casefold() in FIELDS:
            name, found = name.casefold(), columns.fields
        else:
            for cause in _mistakes(name, absent):
                raise table.error(line, index, cause)
            name, found = predefined_name(name), columns.resources
        if found.setdefault(name, index) != index:
            raise table.error(line, index, f"column {found[name] + 1} is {name!r} too")
    for name in REQUIRED:
        if name in absent:
            raise table.error(line, None, f"the column {name!r} is required")
    return columns


def is_custom(resource: str) -> bool:
    """Whether it is none of Ray's own resources, so that its column may be no resource at all."""
    known = resource in ("CPU", *BYTE_RESOURCES, *DEVICE_RESOURCES)
    return not (known or resource.startswith(ACCELERATOR_PREFIX))


def _mistakes(name: str, absent: set[str]) -> Iterator[str]:
    if len(name) > MAX_NAME_CHARS or not name.isprintable():
        yield f"a name must be printable text of at most {MAX_NAME_CHARS} characters"
    if guess := did_you_mean(name, sorted(absent), _LIKENESS):
        yield f"unknown column{guess}"
    if (meant := predefined_name(name)).casefold() != name.casefold():
        unit = ", in bytes or with a unit such as 16Gi" if meant in BYTE_RESOURCES else ""
        yield f"Ray calls this resource {meant!r}{unit}; rename the column"
