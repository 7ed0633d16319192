"""Reads the history in the order in which it was stored."""

import time
import uuid
from collections.abc import Iterator
from typing import NamedTuple

from heliostat.api.telemetry.v1.telemetry_pb2 import EVENT_KIND_GAP, Event
from heliostat.model.reason import Code, Reason, counted
from heliostat.storage import Database
from heliostat.wire.reason import write_reason
from heliostat.wire.times import timestamp
from heliostat_telemetry.event_store import served

UNKNOWN_SERIAL = -1


class Bookmark(NamedTuple):
    """The place after an event. It outlasts the event, and also a history that was begun anew."""

    id: str = ""
    serial: int = 0


class EventReader:
    def __init__(self, history: Database) -> None:
        self._history = history

    def last(self, before_s: float | None = None) -> Bookmark:
        if before_s is None:
            query = "SELECT id, serial FROM events ORDER BY serial DESC LIMIT 1"
            return Bookmark(*self._history.execute(query).fetchone() or ("", self._last_serial()))
        query = "SELECT id, serial FROM events WHERE +time_us < ? ORDER BY serial DESC LIMIT 1"
        return Bookmark(*self._history.execute(query, (before_s * 1e6,)).fetchone() or ())

    def find(self, event_id: str, known: Bookmark) -> Bookmark:
        """The place after an event that the hub names."""
        if event_id == known.id:
            return known
        if not event_id:
            return Bookmark()
        query = "SELECT serial FROM events WHERE cluster = 0 AND id = ?"
        found = self._history.execute(query, (event_id,)).fetchone()
        return Bookmark(event_id, found[0] if found else UNKNOWN_SERIAL)

    def position(self, mark: Bookmark) -> int:
        """Its serial, or 0 if it is not of this history."""
        query = "SELECT id FROM events WHERE serial = ?"
        found = self._history.execute(query, (mark.serial,)).fetchone()
        is_ours = found[0] == mark.id if found else 0 <= mark.serial <= self._last_serial()
        return mark.serial if is_ours else 0

    def read(
        self, start: Bookmark, sent: Bookmark, end: Bookmark | None, most: int
    ) -> Iterator[tuple[Event, Bookmark]]:
        """The events after `start` and `sent`, up to `end`. A gap stands for the pruned ones."""
        after = max(self.position(start), self.position(sent))
        until = self._last_serial() if end is None else self.position(end)
        query = "SELECT serial, time_us / 1e6 FROM events ORDER BY serial LIMIT 1"
        first, time_s = self._history.execute(query).fetchone() or (until + 1, time.time())
        if (pruned_until := min(first - 1, until)) > after:
            count = 0 if sent.serial == UNKNOWN_SERIAL else pruned_until - after
            # The same gap has the same id, so the hub stores it once however often it is sent.
            name = uuid.uuid5(uuid.NAMESPACE_OID, f"{sent.id} {after} {pruned_until}").hex
            what = counted(count, "event") if count else "some events"
            cause = f"the cluster's history dropped {what} before the hub had them"
            yield gap_event(name, time_s, count, cause), Bookmark(name, pruned_until)
            most -= 1
        rows = self._history.execute(
            "SELECT serial, body FROM events WHERE serial > ? AND serial <= ? ORDER BY 1 LIMIT ?",
            (after, until, most),
        )
        for serial, body in rows:
            event = served(body)
            yield event, Bookmark(event.id, serial)

    def _last_serial(self) -> int:
        query = "SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = 'events'"
        return int(self._history.execute(query).fetchone()[0])


def gap_event(event_id: str, time_s: float, count: int, cause: str) -> Event:
    return Event(
        id=event_id,
        time=timestamp(time_s),
        kind=EVENT_KIND_GAP,
        reason=write_reason(Reason(Code.EVENTS_DROPPED, cause)),
        count=count,
    )
