"""Reads the hub's clusters a slice at a time, since years of them have ended.

A query that may meet any number of them is a generator, which yields after each slice. Other work
can then use the database, so whatever the query has read may have changed or gone by its next step.
"""

import json
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from heliostat.storage import Database
from heliostat_telemetry.hub.selection import Selection

ResultT = TypeVar("ResultT")
Steps: TypeAlias = Generator[None, None, ResultT]

SLICE_ROWS = 1000
PAST_ALL_KEYS = 2**62
IN_KEYS = "IN (SELECT value FROM json_each(:keys))"


class Scope(NamedTuple):
    """Rows of `reports`: a slice, or a range of an index that goes on by condition and time."""

    source: str
    """What follows FROM, up to the end of a WHERE clause."""
    values: dict[str, Any]


def scopes(database: Database, selection: Selection) -> Iterator[Scope]:
    """Together they have each selected cluster once."""
    if selection.cluster:
        for keys in matches(database, selection):
            yield Scope(f"reports NOT INDEXED WHERE cluster {IN_KEYS}", {"keys": json.dumps(keys)})
    elif selection.namespaces is None:
        yield Scope("reports INDEXED BY reports_by_condition WHERE TRUE", {})
    else:
        source = "reports INDEXED BY reports_by_namespace WHERE namespace = :namespace"
        for namespace in selection.namespaces:
            yield Scope(source, {"namespace": namespace})


def matches(database: Database, selection: Selection) -> Iterator[list[int]]:
    """The keys that `selection.cluster` selects. A RayJob's name can be reused without end."""
    test, values = selection.as_sql()
    name, seen = selection.cluster, "FALSE"
    for column, last in (("name", name), ("owner_name", name), ("uid", selection.last_uid)):
        select = f"SELECT {column}, key, {test} AND NOT ({seen}) FROM clusters"
        text, key = name, 0
        # SQLite would not seek to a key by `(column, key) > (?, ?)`.
        while rows := database.execute(
            f"""
            {select} WHERE {column} = :text AND key > :key
            UNION ALL {select} WHERE {column} > :text AND {column} <= :last
            ORDER BY 1, 2 LIMIT {SLICE_ROWS}
            """,
            values | {"text": text, "key": key, "last": last},
        ).fetchall():
            text, key, _ = rows[-1]
            yield [key for _, key, is_new in rows if is_new]
        seen += f" OR {column} = :cluster"


def with_details(database: Database, below: int = PAST_ALL_KEYS) -> list[int]:
    """The next slice of the clusters whose last report is still kept, the newest first."""
    query = "SELECT DISTINCT cluster FROM details WHERE cluster < ? ORDER BY cluster DESC LIMIT ?"
    return [key for (key,) in database.execute(query, (below, SLICE_ROWS))]


def sliced(keys: Sequence[int]) -> Iterator[list[int]]:
    return (list(keys[at : at + SLICE_ROWS]) for at in range(0, len(keys), SLICE_ROWS))
