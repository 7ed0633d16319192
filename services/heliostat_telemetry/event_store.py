"""Events in SQLite, kept within a limit on their number and their age."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from heliostat.api.telemetry.v1 import telemetry_pb2
from heliostat.errors import InvalidInputError
from heliostat.storage import Database

FILE_NAME = "history.sqlite"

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
)

_PAGE_TOKEN = re.compile(r"([0-9]{1,18})\.([0-9]{1,18})")
# Events from Heliostat 0.1.0 quote a failed set-up's output after these words. It can hold secrets.
_SET_UP_OUTPUT = re.compile(r"(a command exited with -?[0-9]+): ")


@dataclass(frozen=True, slots=True)
class Retention:
    max_events: int = 200_000
    max_age_s: float = 30 * 86_400.0


class EventStore:
    """Not safe for use from two threads at once."""

    def __init__(self, database: Database, retention: Retention) -> None:
        self._database = database
        self._retention = retention

    def add(self, events: Sequence[telemetry_pb2.Event], now_s: float) -> int:
        """Store the events that are new, and return their number."""
        rows = [
            (
                event.id,
                event.time.ToMicroseconds(),
                event.kind,
                event.decision_id,
                event.node_type,
                event.instance_id,
                event.SerializeToString(),
            )
            for event in events
        ]
        with self._database:
            insert = "INSERT OR IGNORE INTO events VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)"
            stored = self._database.executemany(insert, rows).rowcount
        self.prune(now_s)
        return max(stored, 0)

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
        tests: dict[str, Sequence[int | str]] = {"TRUE": ()}
        for column in ("kind", "decision_id", "node_type", "instance_id"):
            if value := getattr(query, column):
                tests[f"{column} = ?"] = (value,)
        if query.HasField("start_time"):
            tests["time_us >= ?"] = (query.start_time.ToMicroseconds(),)
        if query.HasField("end_time"):
            tests["time_us < ?"] = (query.end_time.ToMicroseconds(),)
        if query.page_token:
            position = _PAGE_TOKEN.fullmatch(query.page_token)
            if position is None:
                raise InvalidInputError("page_token is not one that ListEvents returned")
            tests["(time_us, serial) < (?, ?)"] = [int(part) for part in position.groups()]
        rows = self._database.execute(
            f"SELECT time_us, serial, body FROM events WHERE {' AND '.join(tests)} "
            "ORDER BY time_us DESC, serial DESC LIMIT ?",
            [*(value for values in tests.values() for value in values), size + 1],
        ).fetchall()
        last = rows[size - 1] if len(rows) > size else None
        return telemetry_pb2.ListEventsResponse(
            events=[_served(body) for _, _, body in rows[:size]],
            next_page_token=f"{last[0]}.{last[1]}" if last else "",
        )


def _served(body: bytes) -> telemetry_pb2.Event:
    event = telemetry_pb2.Event.FromString(body)
    if quoted := _SET_UP_OUTPUT.search(event.reason.message):
        event.reason.message = event.reason.message[: quoted.end(1)]
    return event
