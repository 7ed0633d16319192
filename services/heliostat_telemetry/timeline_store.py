"""Nodes, pending work and cost over time, in SQLite, for one cluster or for all of a hub's.

A row covers a stretch of time, so a sample fills every step that it spans, and time that no row
covers is not on record. As a cluster adds samples, its older ones are merged into longer steps.
One that has ended adds none, so a short job keeps its detail until it is past the retention.
Thirty days take about 2,600 rows in a cluster's own history, and 1,400 on a hub.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Self

from heliostat.api.telemetry.v1 import timeline_pb2
from heliostat.cost.steps import DAY_S, HOUR_S
from heliostat.errors import InvalidInputError
from heliostat.storage import Database
from heliostat.wire.timeline import MAX_SAMPLES, SAMPLE_S
from heliostat.wire.times import checked_seconds, duration, timestamp

# `step_s` is the step of the clock that the row was merged into, or 0 for a sample as it came.
MIGRATION = """
    CREATE TABLE timeline (
        cluster INTEGER NOT NULL,
        step_s INTEGER NOT NULL,
        start_s INTEGER NOT NULL,
        length_s INTEGER NOT NULL,
        recorded_s REAL NOT NULL,
        busy_nodes REAL NOT NULL,
        idle_nodes REAL NOT NULL,
        starting_nodes REAL NOT NULL,
        cost_per_hour REAL NOT NULL,
        idle_per_hour REAL NOT NULL,
        pending INTEGER NOT NULL,
        unmet INTEGER NOT NULL,
        estimated INTEGER NOT NULL,
        PRIMARY KEY (cluster, step_s, start_s)
    ) WITHOUT ROWID
"""

DEFAULT_POINTS = 200
MAX_POINTS = 1000
MAX_SAMPLE_S = 300
_MAX_FIGURE = 1e15
# Each step, and the age from which rows are merged into it. Each is a multiple of the one before.
_THINNING = {120: 2 * HOUR_S, 600: 8 * HOUR_S, HOUR_S: 2 * DAY_S}
_THIN_EVERY_S = 600
# A multiple of every shorter step above, so that a merged row falls into one point.
_POINT_STEPS_S = (SAMPLE_S, 10, 20, 30, 60, 120, 600, 1800, *(n * HOUR_S for n in (1, 2, 4, 12)))
# Naming every step lets SQLite seek to a time.
_ANY_STEP = f"step_s IN {(0, *_THINNING)}"

_MEANS = ("busy_nodes", "idle_nodes", "starting_nodes", "cost_per_hour", "idle_per_hour")
_PEAKS = ("pending", "unmet", "estimated")
_FIGURES = (*_MEANS, *_PEAKS)
_COLUMNS = ", ".join(("start_s", "length_s", "recorded_s", *_FIGURES))


class Sample(NamedTuple):
    start_s: int
    end_s: int
    recorded_s: float
    """Less than its length if it was merged from samples with gaps between them."""
    figures: Sequence[float]

    @classmethod
    def of(cls, point: timeline_pb2.TimelinePoint, start_s: float, end_s: float) -> Self:
        first, last = math.floor(start_s), math.floor(end_s)
        return cls(first, last, last - first, [getattr(point, name) for name in _FIGURES])

    def within(self, start_s: int, end_s: int) -> "Sample | None":
        first, last = max(self.start_s, start_s), min(self.end_s, end_s)
        if first >= last:
            return None
        share = (last - first) / (self.end_s - self.start_s)
        return Sample(first, last, self.recorded_s * share, self.figures)


class TimelineQuery(NamedTuple):
    start_s: int | None
    end_s: int
    max_points: int


class TimelineStore:
    """Not safe for use from two threads at once. In a cluster's own history, `cluster` is 0."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._run = database.execute

    def add(self, samples: Iterable[Sample], cluster: int = 0) -> None:
        """Time that is on record already is left out, so a retry or a standby adds nothing."""
        with self._database:
            for sample in samples:
                (recorded_to_s,) = self._run(
                    "SELECT start_s + length_s FROM timeline WHERE cluster = ? AND step_s = 0 "
                    "AND start_s < ? ORDER BY start_s DESC LIMIT 1",
                    (cluster, sample.end_s),
                ).fetchone() or (0,)
                if new := sample.within(recorded_to_s, sample.end_s):
                    self._insert(cluster, 0, [new])
                    if new.end_s // _THIN_EVERY_S > recorded_to_s // _THIN_EVERY_S:
                        self._thin(cluster, new.end_s)

    def prune(self, before_s: float, clusters: Sequence[int] = (0,)) -> None:
        with self._database:
            self._run(
                f"DELETE FROM timeline WHERE {_ANY_STEP} AND start_s < ? "
                "AND cluster IN (SELECT value FROM json_each(?))",
                (before_s, str(list(clusters))),
            )

    def answer(self, query: TimelineQuery, cluster: int = 0) -> timeline_pb2.GetTimelineResponse:
        from_s, end_s = query.start_s or 0, query.end_s
        samples, least_s = [], SAMPLE_S
        for merged_s, *row in self._run(
            f"SELECT step_s, {_COLUMNS} FROM timeline WHERE cluster = ? AND {_ANY_STEP} "
            "AND start_s < ? AND start_s + length_s > ?",
            (cluster, end_s, from_s),
        ):
            if sample := _sample_of(*row).within(from_s, end_s):
                samples.append(sample)
                least_s = max(least_s, merged_s)
        if query.start_s is None:
            from_s = min((each.start_s for each in samples), default=end_s)
        step_s = next(
            each
            for each in itertools.chain(_POINT_STEPS_S, (DAY_S << n for n in itertools.count()))
            if each >= least_s and (end_s - 1) // each - from_s // each < query.max_points
        )
        answer = timeline_pb2.GetTimelineResponse(step=duration(step_s))
        for each in _in_steps(samples, step_s):
            figures = zip(_FIGURES, each.figures, strict=True)
            answer.points.add(
                start_time=timestamp(each.start_s // step_s * step_s), **dict(figures)
            )
        return answer

    def _thin(self, cluster: int, now_s: int) -> None:
        for finer_s, step_s in itertools.pairwise((0, *_THINNING)):
            rows = self._run(
                "DELETE FROM timeline WHERE cluster = ? AND step_s = ? AND start_s < ? "
                f"RETURNING {_COLUMNS}",
                (cluster, finer_s, (now_s - _THINNING[step_s]) // step_s * step_s),
            ).fetchall()
            self._insert(cluster, step_s, _in_steps(itertools.starmap(_sample_of, rows), step_s))

    def _insert(self, cluster: int, step_s: int, samples: Iterable[Sample]) -> None:
        self._database.executemany(
            f"INSERT OR IGNORE INTO timeline VALUES (?, ?, ?, ?, ?{', ?' * len(_FIGURES)})",
            [
                (cluster, step_s, start_s, end_s - start_s, recorded_s, *figures)
                for start_s, end_s, recorded_s, figures in samples
            ],
        )


def _sample_of(start_s: int, length_s: int, recorded_s: float, *figures: float) -> Sample:
    return Sample(start_s, start_s + length_s, recorded_s, figures)


def _in_steps(samples: Iterable[Sample], step_s: int) -> Iterator[Sample]:
    """One for each step of the clock that has any, oldest first."""
    by_step: defaultdict[int, list[Sample]] = defaultdict(list)
    for sample in samples:
        for start_s in range(sample.start_s // step_s * step_s, sample.end_s, step_s):
            if part := sample.within(start_s, start_s + step_s):
                by_step[start_s].append(part)
    for _, parts in sorted(by_step.items()):
        starts, ends, weights, figures = zip(*parts, strict=True)
        columns, recorded_s = list(zip(*figures, strict=True)), sum(weights)
        means = [
            round(sum(x * w for x, w in zip(column, weights, strict=True)) / recorded_s, 6)
            for column in columns[: len(_MEANS)]
        ]
        yield Sample(
            min(starts), max(ends), recorded_s, [*means, *map(max, columns[len(_MEANS) :])]
        )


def read_timeline_query(request: timeline_pb2.GetTimelineRequest, now_s: float) -> TimelineQuery:
    start_s = checked_seconds(request.start_time, "start_time")
    end_s = checked_seconds(request.end_time, "end_time")
    if not request.HasField("end_time"):
        end_s = now_s
    elif request.HasField("start_time") and end_s <= start_s:
        raise InvalidInputError("end_time must be after start_time")
    if request.max_points < 0:
        raise InvalidInputError("max_points must not be negative")
    return TimelineQuery(
        math.floor(start_s) if request.HasField("start_time") else None,
        math.ceil(end_s),
        min(request.max_points or DEFAULT_POINTS, MAX_POINTS),
    )


def read_samples(request: timeline_pb2.RecordTimelineRequest, now_s: float) -> list[Sample]:
    if len(request.samples) > MAX_SAMPLES:
        raise InvalidInputError(f"samples: one call can record at most {MAX_SAMPLES:,} samples")
    samples = []
    for index, each in enumerate(request.samples):
        where = f"samples[{index}]"
        start_s = checked_seconds(each.point.start_time, f"{where}.point.start_time")
        end_s = checked_seconds(each.end_time, f"{where}.end_time")
        if not 0 < end_s - start_s <= MAX_SAMPLE_S:
            raise InvalidInputError(f"{where} must end after it starts, within {MAX_SAMPLE_S} s")
        # It would never grow old enough to be dropped.
        if end_s > now_s + DAY_S:
            raise InvalidInputError(f"{where}.end_time is over a day ahead of the server's clock")
        for name in _FIGURES:
            if not 0 <= getattr(each.point, name) <= _MAX_FIGURE:
                raise InvalidInputError(f"{where}.point.{name} must be from 0 to {_MAX_FIGURE:g}")
        samples.append(Sample.of(each.point, start_s, end_s))
    return samples
