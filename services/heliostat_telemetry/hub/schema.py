"""The tables of `hub.sqlite`."""

from heliostat_telemetry import event_store
from heliostat_telemetry.hub import cluster_table
from heliostat_telemetry.hub.ledger.store import MIGRATION as LEDGER_TABLES

FILE_NAME = "hub.sqlite"
# "HHUB". It tells a hub's file from any other SQLite file.
APPLICATION_ID = 0x48485542

# Times are by the hub's clock, but for `sent_s`. `condition` is a `ClusterCondition`, and `summary`
# is a `HubCluster` with what the last status gave. A row of `details` is a part of a report, whole.
_REPORTS = """
    CREATE TABLE reports (
        cluster INTEGER PRIMARY KEY,
        first_s REAL NOT NULL,
        last_s REAL NOT NULL,
        due_s REAL NOT NULL,
        sent_s REAL NOT NULL DEFAULT 0,
        accepted_s REAL NOT NULL DEFAULT 0,
        condition INTEGER NOT NULL,
        condition_s REAL NOT NULL,
        problem TEXT NOT NULL DEFAULT '',
        waiting_since_s REAL,
        version TEXT NOT NULL DEFAULT '',
        cost_per_hour REAL NOT NULL DEFAULT 0,
        summary BLOB NOT NULL DEFAULT x''
    );
    CREATE INDEX reports_by_condition ON reports (condition, condition_s);
    CREATE INDEX reports_by_first ON reports (first_s);
    CREATE TABLE details (
        cluster INTEGER NOT NULL,
        part TEXT NOT NULL,
        received_s REAL NOT NULL,
        items INTEGER NOT NULL,
        per_month REAL NOT NULL,
        largest_per_month REAL NOT NULL,
        estimated INTEGER NOT NULL,
        body BLOB NOT NULL,
        UNIQUE (cluster, part)
    );
    CREATE TABLE event_cursors (
        cluster INTEGER NOT NULL,
        ledger_id TEXT NOT NULL,
        last_event_id TEXT NOT NULL,
        PRIMARY KEY (cluster, ledger_id)
    ) WITHOUT ROWID
"""

_SHARES = """
    CREATE INDEX events_by_cluster ON events (cluster, time_us);
    CREATE TABLE event_counts (
        cluster INTEGER PRIMARY KEY, namespace TEXT NOT NULL, events INTEGER NOT NULL
    );
    CREATE TABLE cluster_bytes (cluster INTEGER PRIMARY KEY, bytes REAL NOT NULL);
    CREATE TABLE namespace_bytes (namespace TEXT PRIMARY KEY, bytes REAL NOT NULL) WITHOUT ROWID
"""

MIGRATIONS = (
    ";".join(
        [
            f"PRAGMA application_id = {APPLICATION_ID}",
            cluster_table.MIGRATION,
            *event_store.MIGRATIONS[:2],
            LEDGER_TABLES,
            _REPORTS,
            _SHARES,
        ]
    ),
)
