"""Reads a workload's `jobs`: a CSV file with one row for each job."""

import math
import zlib
from collections.abc import Callable, Sequence
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypeVar

from heliostat.config.fields import MAX_SECONDS
from heliostat.config.kuberay.quantity import parse_quantity
from heliostat.config.parsing.document import did_you_mean, read_text, shown
from heliostat.config.parsing.durations import MAX_DURATION_S, seconds_of
from heliostat.config.resource_mistakes import LEAST_REQUEST_BYTES
from heliostat.model.demand import Bundle
from heliostat.model.reason import counted, duration
from heliostat.model.resources import BYTE_RESOURCES, MAX_AMOUNT, to_fixed, to_shape
from heliostat_sim.ray.jobs import JobKind, Work
from heliostat_sim.workloads.csv_table import CsvTable, DecimalMarks
from heliostat_sim.workloads.entries import MAX_BUNDLES, amount_mistake
from heliostat_sim.workloads.job_columns import REQUIRED, is_custom, read_columns
from heliostat_sim.workloads.listed_jobs import ListedJob
from heliostat_sim.workloads.workload import MAX_JOBS, JobListFile, name_by_shape

MAX_JOB_LIST_BYTES = 256 * 2**20

_KINDS = {kind.name.lower(): kind for kind in JobKind}
_SHOWN_OF_CYCLE = 5
_T = TypeVar("_T")


class _Row(NamedTuple):
    line: int
    at_s: float
    runs_s: float
    id: str
    after: str
    work: Work


def read_job_list(
    path: Path, duration_s: float, room: float
) -> tuple[list[ListedJob], JobListFile]:
    """`room` is what the workload's other work leaves of `MAX_JOBS`."""
    table = CsvTable(read_text(path, MAX_JOB_LIST_BYTES), str(path), REQUIRED)
    reader = _Reader(table, room)
    rows = sorted(reader.rows(), key=_submission_order)
    at_s, warnings = reader.fields["at_s"], reader.warnings
    if not rows:
        raise table.error(table.header_line, None, "there are no jobs below the header")
    jobs = _linked(rows, table, reader.fields)
    if late := [row for row in rows if row.at_s >= duration_s]:
        cause = f"the workload's duration of {duration(duration_s)}"
        if len(late) == len(rows):
            raise table.error(late[0].line, at_s, f"even the first job is not within {cause}")
        place = table.place(late[0].line, at_s)
        warnings.append(f"{place}: leaving out {counted(len(late), 'job')} beyond {cause}")
    used = {name for row in rows for name, _ in row.work.bundles[0].shape}
    custom = {
        name: table.place(table.header_line, column)
        for name, column in reader.resources.items()
        if is_custom(name) and name in used
    }
    return jobs, JobListFile(path, tuple(warnings), custom)


def _submission_order(row: _Row) -> tuple[float, int, str, int]:
    """The order of rows must not matter. A checksum breaks ties without favouring short jobs."""
    values = f"{row.runs_s} {row.work.kind} {len(row.work.bundles)} {row.work.name} {row.after}"
    return row.at_s, len(row.id), row.id, zlib.crc32(values.encode())


class _Reader:
    def __init__(self, table: CsvTable, room: float) -> None:
        self.fields, self.resources, unnamed = read_columns(table)
        self.warnings: list[str] = []
        self._table = table
        self._room = room
        self._marks = DecimalMarks(table)
        # Counting is much quicker than reading the values.
        for line, _ in islice(table.rows(), int(room), None):
            raise self._too_many(line)
        for column in unnamed:
            self._warn(column, "ignored, since it has no name")
        for name in self._text_columns():
            self._warn(self.resources.pop(name), "ignored, since it holds text and not amounts")
        if not self.resources:
            self._warn(None, "no column is a resource, so each job is taken to need 1 CPU")

    def rows(self) -> list[_Row]:
        rows, bundles = [], 0
        works: dict[tuple[str, ...], Work] = {}
        of_work = [self.fields[name] for name in ("kind", "bundles") if name in self.fields]
        of_work += self.resources.values()
        for line, cells in self._table.rows():
            key = tuple(cells[column] for column in of_work)
            work = works.get(key) or works.setdefault(key, self._work(line, cells))
            if (bundles := bundles + len(work.bundles)) > self._room:
                raise self._too_many(line)
            at_s = self._number(line, cells, self.fields["at_s"], _submission_time)
            runs_s = self._number(line, cells, self.fields["runs_s"], _seconds)
            names = self._text(cells, "id"), self._text(cells, "after")
            rows.append(_Row(line, at_s, runs_s, *names, work))
        self._marks.check()
        return rows

    def _text_columns(self) -> list[str]:
        """Those of unknown name that have cells, and no amount among them."""
        undecided = {name: column for name, column in self.resources.items() if is_custom(name)}
        filled = set()
        for _, cells in self._table.rows():
            if not undecided:
                break
            for name, column in list(undecided.items()):
                if cells[column]:
                    filled.add(name)
                    if _quantity(cells[column].replace(",", ".")) is not None:
                        del undecided[name]
        return [name for name in undecided if name in filled]

    def _work(self, line: int, cells: list[str]) -> Work:
        error, text = self._table.error, self._text(cells, "kind") or "task"
        if (kind := _KINDS.get(text.casefold().removesuffix("s"))) is None:
            cause = f"must be one of {', '.join(_KINDS)}, not {shown(text)}"
            raise error(line, self.fields["kind"], cause + did_you_mean(text, _KINDS))
        count = 1
        if self._text(cells, "bundles"):
            count = self._number(line, cells, self.fields["bundles"], _bundle_count)
        if count > 1 and kind is not JobKind.GROUP:
            raise error(line, self.fields["bundles"], "only the kind group has several bundles")
        amounts = {
            name: self._number(line, cells, column, _amount_reader(name))
            for name, column in self.resources.items()
            if cells[column]
        }
        shape = to_shape(to_fixed(amounts if self.resources else {"CPU": 1}, self._table.source))
        if kind is JobKind.GROUP and not shape:
            raise error(line, self.fields["kind"], "a group's bundles must reserve something")
        return Work((Bundle(shape),) * count, kind=kind, name=name_by_shape(kind, Bundle(shape)))

    def _number(self, line: int, cells: list[str], column: int, read: Callable[[str], _T]) -> _T:
        text = cells[column]
        try:
            value = read(text.replace(",", "."))
        except ValueError as error:
            cause = f"{error}, not {shown(text) if text else 'empty'}"
            if text.count(",") + text.count(".") > 1:
                cause += "; leave out separators for thousands"
            raise self._table.error(line, column, cause) from None
        self._marks.note(line, column, text)
        return value

    def _text(self, cells: list[str], field: str) -> str:
        return cells[self.fields[field]] if field in self.fields else ""

    def _warn(self, column: int | None, text: str) -> None:
        self.warnings.append(f"{self._table.place(self._table.header_line, column)}: {text}")

    def _too_many(self, line: int) -> Exception:
        cause = f"the workload passes its limit of {MAX_JOBS:,} tasks, actors and bundles here"
        return self._table.error(line, None, cause)


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        try:
            seconds = seconds_of(text.lower(), most_s=math.inf)
        except ValueError:
            raise ValueError("must be seconds, or a time with a unit such as 5m or 1h30m") from None
    if not 0 <= seconds <= MAX_SECONDS:
        raise ValueError("must be from 0 seconds to 100 years")
    return seconds


def _submission_time(text: str) -> float:
    if (seconds := _seconds(text)) > MAX_DURATION_S:
        days = MAX_DURATION_S / 86_400
        raise ValueError(f"must count from the workload's start and be at most {days:.0f} days")
    return seconds


def _bundle_count(text: str) -> int:
    count = _quantity(text)
    if count is None or not 1 <= count <= MAX_BUNDLES or count % 1:
        raise ValueError(f"must be a whole number from 1 to {MAX_BUNDLES:,}")
    return int(count)


@lru_cache(maxsize=1024)
def _quantity(text: str) -> float | None:
    if (amount := parse_quantity(text)) is None:
        return None
    return float(amount) if abs(amount) < 10**30 else math.inf


def _amount_reader(name: str) -> Callable[[str], float]:
    def read(text: str) -> float:
        if (amount := _quantity(text)) is None:
            why = "other cells make this column a resource, so it " if is_custom(name) else ""
            raise ValueError(f"{why}must be a number or a quantity such as 16Gi")
        if not 0 <= amount <= MAX_AMOUNT:
            raise ValueError(f"must be from 0 to {MAX_AMOUNT:g}")
        if name in BYTE_RESOURCES and 0 < amount < LEAST_REQUEST_BYTES:
            raise ValueError("is in bytes unless it has a unit as in 16Gi, and must be 1Mi or more")
        if mistake := amount_mistake(name, amount):
            raise ValueError(mistake)
        return amount

    return read


def _linked(rows: Sequence[_Row], table: CsvTable, fields: dict[str, int]) -> list[ListedJob]:
    """The jobs, with the ids in `after` turned into positions."""
    positions: dict[str, int] = {}
    for position, row in enumerate(rows):
        if row.id and positions.setdefault(row.id, position) != position:
            first, second = sorted((row.line, rows[positions[row.id]].line))
            raise table.error(second, fields["id"], f"{shown(row.id)} is on line {first} too")
    jobs = []
    for row in rows:
        try:
            after = tuple({positions[name]: None for name in row.after.split()})
        except KeyError as error:
            [name] = error.args
            hint = "; separate ids with spaces" if {",", ";"} & set(name) else ""
            cause = f"no job has the id {shown(name)}{hint}"
            raise table.error(row.line, fields["after"], cause) from None
        jobs.append(ListedJob(row.at_s, row.runs_s, row.work, after))
    if cycle := _cycle(jobs):
        names = [shown(rows[each].id) for each in cycle[:_SHOWN_OF_CYCLE]]
        names += ["..."] * (len(cycle) > _SHOWN_OF_CYCLE)
        cause = f"these jobs wait for each other: {' after '.join([*names, names[0]])}"
        raise table.error(rows[cycle[0]].line, fields["after"], cause)
    return jobs


def _cycle(jobs: Sequence[ListedJob]) -> list[int]:
    """Positions of jobs, each of which waits for the next and the last for the first."""
    try:
        TopologicalSorter({n: job.after for n, job in enumerate(jobs) if job.after}).prepare()
    except CycleError as error:
        return list(reversed(error.args[1][1:]))
    return []
