"""The tables of `hub.sqlite`."""

from heliostat_telemetry import event_store, timeline_store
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
        namespace TEXT NOT NULL,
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
    CREATE INDEX reports_by_namespace ON reports (namespace, condition, condition_s);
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

# Each filter of a hub's events has an index in order of time.
_EVENTS = """
    ALTER TABLE events ADD COLUMN namespace TEXT;
    CREATE TRIGGER event_added AFTER INSERT ON events BEGIN
        UPDATE events SET namespace = (SELECT namespace FROM clusters WHERE key = new.cluster)
        WHERE serial = new.serial;
    END;
    DROP INDEX events_by_decision;
    DROP INDEX events_by_instance;
    CREATE INDEX events_by_decision ON events (decision_id, time_us);
    CREATE INDEX events_by_instance ON events (instance_id, time_us);
    CREATE INDEX events_by_node_type ON events (node_type, time_us);
    CREATE INDEX events_by_cluster ON events (cluster, time_us);
    CREATE INDEX events_by_namespace ON events (namespace, time_us) WHERE namespace NOT NULL
"""

_SHARES = """
    CREATE TABLE event_counts (
        cluster INTEGER PRIMARY KEY, namespace TEXT NOT NULL, events INTEGER NOT NULL
    );
    CREATE INDEX event_counts_by_namespace ON event_counts (namespace, events);
    CREATE TABLE cluster_bytes (cluster INTEGER PRIMARY KEY, bytes REAL NOT NULL);
    CREATE TABLE namespace_bytes (namespace TEXT PRIMARY KEY, bytes REAL NOT NULL) WITHOUT ROWID
"""

# Counts are kept as rows change, so that nothing has to read all rows to count them.
_COUNT_NEW = """
    INSERT INTO condition_counts VALUES (new.namespace, new.condition, 1)
    ON CONFLICT DO UPDATE SET clusters = clusters + 1
"""
_UNCOUNT_OLD = """
    UPDATE condition_counts SET clusters = clusters - 1
    WHERE namespace = old.namespace AND condition = old.condition;
    DELETE FROM condition_counts WHERE namespace = old.namespace AND clusters = 0
"""
_COUNTS = f"""
    CREATE TABLE condition_counts (
        namespace TEXT NOT NULL,
        condition INTEGER NOT NULL,
        clusters INTEGER NOT NULL,
        PRIMARY KEY (namespace, condition)
    ) WITHOUT ROWID;
    CREATE TRIGGER cluster_added AFTER INSERT ON reports BEGIN {_COUNT_NEW}; END;
    CREATE TRIGGER cluster_dropped AFTER DELETE ON reports BEGIN {_UNCOUNT_OLD}; END;
    CREATE TRIGGER condition_changed AFTER UPDATE OF condition ON reports
    WHEN new.condition != old.condition BEGIN {_UNCOUNT_OLD}; {_COUNT_NEW}; END;
    CREATE TABLE namespace_events (
        namespace TEXT PRIMARY KEY, events INTEGER NOT NULL
    ) WITHOUT ROWID;
    CREATE TRIGGER first_events_counted AFTER INSERT ON event_counts BEGIN
        INSERT INTO namespace_events VALUES (new.namespace, new.events)
        ON CONFLICT DO UPDATE SET events = events + new.events;
    END;
    CREATE TRIGGER events_counted AFTER UPDATE ON event_counts BEGIN
        UPDATE namespace_events SET events = events + new.events - old.events
        WHERE namespace = new.namespace;
    END
"""

MIGRATIONS = (
    ";".join(
        [
            f"PRAGMA application_id = {APPLICATION_ID}",
            cluster_table.MIGRATION,
            *event_store.MIGRATIONS[:2],
            LEDGER_TABLES,
            _REPORTS,
            _EVENTS,
            _SHARES,
            _COUNTS,
        ]
    ),
    timeline_store.MIGRATION,
)
