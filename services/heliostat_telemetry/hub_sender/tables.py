"""What the sender keeps in the ledger. Only this module is loaded when there is no hub."""

from heliostat.cost.meter import STEP_S
from heliostat.cost.steps import HOUR_S
from heliostat.storage import Database

# A row of `reported_clusters` has the costs from its `start_s`, and the events after its
# `start_event`, up to where the next row begins. `hub_*` is what the hub last confirmed.
MIGRATION = """
    CREATE TABLE reported_clusters (
        number INTEGER PRIMARY KEY,
        info BLOB NOT NULL,
        start_s REAL NOT NULL,
        start_event_id TEXT NOT NULL,
        start_event_serial INTEGER NOT NULL,
        end_s REAL,
        has_stopped INTEGER NOT NULL DEFAULT 0,
        hub_has_all INTEGER NOT NULL DEFAULT 0,
        hub_cost_end_s REAL NOT NULL DEFAULT 0,
        hub_event_id TEXT NOT NULL DEFAULT '',
        hub_event_serial INTEGER NOT NULL DEFAULT 0
    );
    CREATE TABLE late_hours (serial INTEGER PRIMARY KEY AUTOINCREMENT, start_s INTEGER UNIQUE)
"""


def note_added(ledger: Database, start_s: float, *, is_late: bool) -> None:
    """Call it within the transaction that adds a minute, or a part of one, to the ledger.

    Time is late if the ledger already has later time, as when a standby fills a gap.
    """
    if is_late:
        note_late(ledger, start_s)
    # Two clusters that meet within a minute share its cost, so a change to it concerns both.
    minute_s = start_s // STEP_S * STEP_S
    ledger.execute(
        "UPDATE reported_clusters SET hub_has_all = 0 WHERE start_s < ? AND end_s > ?",
        (minute_s + STEP_S, minute_s),
    )


def note_late(ledger: Database, time_s: float) -> None:
    """The row stays, so the hour is also sent again after a restart or the hub's restore."""
    ledger.execute("REPLACE INTO late_hours VALUES (NULL, ?)", (time_s // HOUR_S * HOUR_S,))
