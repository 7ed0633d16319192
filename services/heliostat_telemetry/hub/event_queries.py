"""Finds a page of events among those of all clusters, a slice of an index at a time."""

import heapq
from collections.abc import Iterator

from heliostat.api.telemetry.v1 import telemetry_pb2
from heliostat.storage import Database
from heliostat_telemetry.event_store import filters_of, page_of
from heliostat_telemetry.hub import slices
from heliostat_telemetry.hub.cluster_table import INFO_COLUMNS, info_of
from heliostat_telemetry.hub.selection import Selection

_JOINED = "CROSS JOIN clusters ON clusters.key = events.cluster"


def list_events(
    database: Database, query: telemetry_pb2.ListEventsRequest, size: int, selection: Selection
) -> slices.Steps[telemetry_pb2.ListEventsResponse]:
    """Each event names its cluster."""
    run, filters = database.execute, filters_of(query)
    selected, values = selection.as_sql()
    found: list[tuple[int, int]] = []
    for index, in_range, value in _ranges(database, query, selection):
        source = f"events INDEXED BY events_by_{index}"
        below = filters.below
        while True:
            # What is older than a page that is already full cannot be on it.
            earliest_us = found[-1][0] if len(found) > size else filters.earliest_us
            # SQLite would not seek to a serial by `(time_us, serial) < (?, ?)`.
            select = f"SELECT time_us, serial FROM {source} WHERE {in_range}"
            rows = run(
                f"""
                SELECT slice.time_us, slice.serial, {filters.test} AND {selected} FROM (
                    {select} AND time_us = :time_us AND serial < :serial AND :time_us >= :first
                    UNION ALL {select} AND time_us < :time_us AND time_us >= :first
                    ORDER BY 1 DESC, 2 DESC LIMIT {slices.SLICE_ROWS}
                ) AS slice CROSS JOIN events USING (serial) {_JOINED}
                """,
                {"value": value, "first": earliest_us, "time_us": below[0], "serial": below[1]}
                | filters.values
                | values,
            ).fetchall()
            found = heapq.nlargest(size + 1, found + [row[:2] for row in rows if row[2]])
            yield
            if len(rows) < slices.SLICE_ROWS:
                break
            below = min(rows)[:2]
    rows = run(
        f"""
        SELECT body, {INFO_COLUMNS} FROM events {_JOINED}
        WHERE serial {slices.IN_KEYS} ORDER BY time_us DESC, serial DESC
        """,
        {"keys": str([serial for _, serial in found[:size]])},
    ).fetchall()
    answer = page_of([body for body, *_ in rows], found[size - 1] if found[size:] else None)
    for event, (_, *info) in zip(answer.events, rows, strict=True):
        event.cluster.CopyFrom(info_of(*info))
    return answer


def decision_ids(database: Database, cluster_key: int, prefix: str) -> list[str]:
    """Of one cluster, those that begin with these hex digits."""
    rows = database.execute(
        f"""
        SELECT DISTINCT decision_id FROM events INDEXED BY events_by_decision
        WHERE decision_id >= ?1 AND decision_id < ?1 || 'g' AND cluster = ?2
        ORDER BY 1 LIMIT {slices.SLICE_ROWS}
        """,
        (prefix, cluster_key),
    )
    return [each for (each,) in rows]


def _ranges(
    database: Database, query: telemetry_pb2.ListEventsRequest, selection: Selection
) -> Iterator[tuple[str, str, int | str | None]]:
    """An index, a test of its first column and the value, for each range that is to be read."""
    if query.decision_id:
        yield "decision", "decision_id = :value", query.decision_id
    elif query.instance_id:
        yield "instance", "instance_id = :value", query.instance_id
    elif selection.cluster:
        with_events = f"SELECT cluster FROM event_counts WHERE cluster {slices.IN_KEYS}"
        for keys in slices.matches(database, selection):
            # A range that is empty still ends a step.
            for (key,) in database.execute(with_events, {"keys": str(keys)}).fetchall() or [(0,)]:
                yield "cluster", "cluster = :value", key
    elif selection.namespaces is not None:
        for namespace in selection.namespaces:
            yield "namespace", "namespace = :value", namespace
    elif query.node_type:
        yield "node_type", "node_type = :value", query.node_type
    else:
        yield "time", "TRUE", None
