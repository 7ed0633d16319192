"""The hub's table of clusters. Its `key` marks each cluster's rows in the other tables."""

from heliostat.api.telemetry.v1.cluster_info_pb2 import ClusterInfo

# A uid counts only within its namespace, so that no sender can write to another's cluster.
MIGRATION = """
    CREATE TABLE clusters (
        key INTEGER PRIMARY KEY AUTOINCREMENT,
        uid TEXT NOT NULL,
        namespace TEXT NOT NULL,
        name TEXT NOT NULL,
        owner_kind TEXT NOT NULL DEFAULT '',
        owner_name TEXT NOT NULL DEFAULT '',
        team TEXT NOT NULL DEFAULT '',
        UNIQUE (namespace, uid)
    );
    CREATE INDEX clusters_by_uid ON clusters (uid);
    CREATE INDEX clusters_by_name ON clusters (name);
    CREATE INDEX clusters_by_owner ON clusters (owner_name)
"""

_INFO_FIELDS = ("uid", "namespace", "name", "owner_kind", "owner_name", "team")
INFO_COLUMNS = ", ".join(f"clusters.{each}" for each in _INFO_FIELDS)


def info_of(*columns: str) -> ClusterInfo:
    """From the values of `INFO_COLUMNS`."""
    return ClusterInfo(**dict(zip(_INFO_FIELDS, columns, strict=True)))
