"""Events in SQLite, kept within a limit on their number and their age."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from heliostat.api.telemetry.v1 import telemetry_pb2
from heliostat.errors import InvalidInputError
from heliostat.feeds.events import MAX_BATCH
from heliostat.rpc.paging import page_size
from heliostat.storage import Database
from heliostat.wire.times import checked_seconds
from heliostat_telemetry import timeline_store

FILE_NAME = "history.sqlite"
MAX_EVENT_BYTES = 16 * 2**10
MAX_ID_CHARS = 128

# `body` is the whole `Event` message. The other columns only serve queries.
MIGRATIONS = (
    """
    CREATE TABLE events (
        serial INTEGER PRIMARY KEY,
        id TEXT NOT NULL UNIQUE,
        time_us INTEGER NOT NULL,
        kind INTEGER NOT NULL,
        decision_id TEXT NOT NULL,
        node_type TEXT NOT NULL,
        instance_id TEXT NOT NULL,
        body BLOB NOT NULL
    );
    CREATE INDEX events_by_time ON events (time_us);
    CREATE INDEX events_by_decision ON events (decision_id);
    CREATE INDEX events_by_instance ON events (instance_id)
    """,
    """
    CREATE TABLE keyed_events (
        serial INTEGER PRIMARY KEY AUTOINCREMENT,
        cluster INTEGER NOT NULL,
        id TEXT NOT NULL,
        time_us INTEGER NOT NULL,
        kind INTEGER NOT NULL,
        decision_id TEXT NOT NULL,
        node_type TEXT NOT NULL,
        instance_id TEXT NOT NULL,
        body BLOB NOT NULL,
        UNIQUE (cluster, id)
    );
    INSERT INTO keyed_events
    SELECT serial, 0, id, time_us, kind, decision_id, node_type, instance_id, body FROM events;
    DROP TABLE events;
    ALTER TABLE keyed_events RENAME TO events;
    CREATE INDEX events_by_time ON events (time_us);
    CREATE INDEX events_by_decision ON events (decision_id);
    CREATE INDEX events_by_instance ON events (instance_id)
    """,
    timeline_store.MIGRATION,
)

_ALL_TIME_US = 2**62
_PAGE_TOKEN = re.compile(r"([0-9]{1,18})\.([0-9]{1,18})")
# Events from Heliostat 0.1.0 quote a failed set-up's output after these words. It can hold secrets.
_SET_UP_OUTPUT = re.compile(r"(a command exited with -?[0-9]+): ")


@dataclass(frozen=True, slots=True)
class Retention:
    max_events: int = 200_000
    max_age_s: float = 30 * 86_400.0


class EventStore:
    """Not safe for use from two threads at once. In a cluster's own history, `cluster` is 0."""

    def __init__(self, database: Database, retention: Retention) -> None:
        self._database = database
        self._retention = retention

    def add(self, events: Sequence[telemetry_pb2.Event], now_s: float) -> int:
        """Store the events that are new, and return their number."""
        with self._database:
            stored = self.insert(events)
        self.prune(now_s)
        return stored

    def insert(
        self, events: Sequence[telemetry_pb2.Event], cluster: int = 0, latest_s: float = math.inf
    ) -> int:
        """Within the caller's transaction. An event after `latest_s` is filed under that time."""
        rows = [
            (
                cluster,
                event.id,
                round(min(event.time.ToMicroseconds(), latest_s * 1e6)),
                event.kind,
                event.decision_id,
                event.node_type,
                event.instance_id,
                event.SerializeToString(),
            )
            for event in events
        ]
        insert = """
            INSERT OR IGNORE INTO events
                (cluster, id, time_us, kind, decision_id, node_type, instance_id, body)
            VALUES (?, ?, ?, ?, ?, ?, ?, ?)
        """
        return max(self._database.executemany(insert, rows).rowcount, 0)

    def has(self, event_id: str, cluster: int = 0) -> bool:
        query = "SELECT 1 FROM events WHERE cluster = ? AND id = ?"
        return self._database.execute(query, (cluster, event_id)).fetchone() is not None

    def prune(self, now_s: float) -> None:
        oldest_us = round(max(now_s - self._retention.max_age_s, 0) * 1e6)
        with self._database:
            self._database.execute("DELETE FROM events WHERE time_us < ?", (oldest_us,))
            self._database.execute(
                "DELETE FROM events WHERE serial <= (SELECT max(serial) FROM events) - ?",
                (self._retention.max_events,),
            )

    def page(
        self, query: telemetry_pb2.ListEventsRequest, size: int
    ) -> telemetry_pb2.ListEventsResponse:
        filters = filters_of(query)
        time_us, serial = filters.below
        # The unary plus keeps SQLite from using the index on time, if a filter has a better one.
        time = "+time_us" if query.decision_id or query.instance_id else "time_us"
        rows = self._database.execute(
            f"""
            SELECT time_us, serial, body FROM events
            WHERE {filters.test} AND {time} >= :first AND ({time}, serial) < (:time_us, :serial)
            ORDER BY time_us DESC, serial DESC LIMIT {size + 1}
            """,
            filters.values | {"first": filters.earliest_us, "time_us": time_us, "serial": serial},
        ).fetchall()
        last = rows[size - 1][:2] if len(rows) > size else None
        return page_of([body for _, _, body in rows[:size]], last)


class EventFilters(NamedTuple):
    test: str
    """A condition on the table `events`, of all but their time."""
    values: dict[str, int | str]
    earliest_us: int
    below: tuple[int, int]
    """The page's events come before this time and serial."""


def filters_of(query: telemetry_pb2.ListEventsRequest) -> EventFilters:
    columns = ("kind", "decision_id", "node_type", "instance_id")
    values = {column: value for column in columns if (value := getattr(query, column))}
    below = query.end_time.ToMicroseconds() if query.HasField("end_time") else _ALL_TIME_US, 0
    if query.page_token:
        position = _PAGE_TOKEN.fullmatch(query.page_token)
        if position is None:
            raise InvalidInputError("page_token is not one that ListEvents returned")
        below = min(below, (int(position[1]), int(position[2])))
    return EventFilters(
        " AND ".join(["TRUE", *(f"{column} = :{column}" for column in values)]),
        values,
        query.start_time.ToMicroseconds() if query.HasField("start_time") else -_ALL_TIME_US,
        below,
    )


def page_of(
    bodies: Sequence[bytes], last: tuple[int, int] | None
) -> telemetry_pb2.ListEventsResponse:
    """`last` is the time and serial of the last event, if more follow."""
    return telemetry_pb2.ListEventsResponse(
        events=map(served, bodies), next_page_token=f"{last[0]}.{last[1]}" if last else ""
    )


def check_events(events: Sequence[telemetry_pb2.Event]) -> None:
    if len(events) > MAX_BATCH:
        raise InvalidInputError(f"events: one call can record at most {MAX_BATCH:,} events")
    for index, event in enumerate(events):
        where = f"events[{index}]"
        if not 0 < len(event.id) <= MAX_ID_CHARS:
            raise InvalidInputError(f"{where}.id must have from 1 to {MAX_ID_CHARS} characters")
        if not event.HasField("time"):
            raise InvalidInputError(f"{where}.time is required")
        checked_seconds(event.time, f"{where}.time")
        if event.count < 0:
            raise InvalidInputError(f"{where}.count must not be negative")
        if event.ByteSize() > MAX_EVENT_BYTES:
            raise InvalidInputError(f"{where} is larger than {MAX_EVENT_BYTES // 2**10} KiB")


def checked_page_size(query: telemetry_pb2.ListEventsRequest) -> int:
    """Checks the query's times too."""
    checked_seconds(query.start_time, "start_time")
    checked_seconds(query.end_time, "end_time")
    return page_size(query.page_size)


def served(body: bytes) -> telemetry_pb2.Event:
    event = telemetry_pb2.Event.FromString(body)
    if quoted := _SET_UP_OUTPUT.search(event.reason.message):
        event.reason.message = event.reason.message[: quoted.end(1)]
    return event
