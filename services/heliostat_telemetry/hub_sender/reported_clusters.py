"""Which cluster each moment of a ledger, and each event of its history, belongs to.

Outside Kubernetes the files can outlast a Ray cluster, so they may hold several in a row.
"""

from typing import NamedTuple

from heliostat.api.telemetry.v1.cluster_info_pb2 import ClusterInfo
from heliostat_telemetry.cluster_files import ClusterFiles
from heliostat_telemetry.cost_store import CostStore
from heliostat_telemetry.database_thread import DatabaseThread
from heliostat_telemetry.hub_sender.event_reader import Bookmark, EventReader

# Of the clusters that the hub has whole. They are kept to fill a hub that was restored.
KEPT = 100


class ReportedCluster(NamedTuple):
    number: int
    info: ClusterInfo
    start_s: float = 0.0
    start_event: Bookmark = Bookmark()
    end_s: float | None = None
    end_event: Bookmark | None = None
    has_stopped: bool = False
    hub_has_all: bool = False
    hub_cost_end_s: float = 0.0
    hub_event: Bookmark = Bookmark()

    def is_same(self, other: ClusterInfo) -> bool:
        return (self.info.namespace, self.info.uid) == (other.namespace, other.uid)


class ReportedClusters:
    """Call its methods through `disk`."""

    def __init__(self, files: ClusterFiles) -> None:
        self.disk = DatabaseThread("record of reports to the hub", files.thread)
        self.ledger = files.ledger
        self.costs = CostStore(files.ledger)
        self.events = EventReader(files.history)
        self._read_until_s = 0.0
        self._read_until_event: Bookmark | None = None

    def note_read(self) -> None:
        """All that the files hold now may be sent for the latest cluster, and so for no other."""
        _, self._read_until_s = self.costs.extent() or (0.0, 0.0)
        self._read_until_event = self.events.last()

    def all(self) -> list[ReportedCluster]:
        """The latest first."""
        rows = self.ledger.execute(
            """
            SELECT number, info, start_s, start_event_id, start_event_serial, end_s, has_stopped,
                hub_has_all, hub_cost_end_s, hub_event_id, hub_event_serial
            FROM reported_clusters ORDER BY number DESC
            """
        )
        found: list[ReportedCluster] = []
        for number, info, start_s, start_id, start_serial, end_s, stopped, whole, *hub in rows:
            found.append(
                ReportedCluster(
                    number,
                    ClusterInfo.FromString(info),
                    start_s,
                    Bookmark(start_id, start_serial),
                    end_s,
                    found[-1].start_event if found else None,
                    bool(stopped),
                    bool(whole),
                    hub[0],
                    Bookmark(*hub[1:]),
                )
            )
        return found

    def latest(self) -> ReportedCluster | None:
        return next(iter(self.all()), None)

    def running(self, info: ClusterInfo, since_s: float, *, saw_previous: bool) -> ReportedCluster:
        """Record that this cluster runs now. The first one also gets all earlier time."""
        latest, run = self.latest(), self.ledger.execute
        with self.ledger:
            if latest is None or not latest.is_same(info):
                start_s, start_event = self._start(latest, since_s, saw_previous)
                run(
                    """
                    UPDATE reported_clusters SET end_s = ?, has_stopped = 1, hub_has_all = 0
                    WHERE end_s IS NULL
                    """,
                    (start_s,),
                )
                added = run(
                    """
                    INSERT INTO reported_clusters
                        (info, start_s, start_event_id, start_event_serial)
                    VALUES (x'', ?, ?, ?)
                    """,
                    (start_s, *start_event),
                )
                run(
                    "DELETE FROM reported_clusters WHERE hub_has_all AND number < ? - ? AND number "
                    "< (SELECT min(number) FROM reported_clusters WHERE NOT hub_has_all)",
                    (added.lastrowid, KEPT),
                )
            run(
                """
                UPDATE reported_clusters SET info = ?, has_stopped = 0, hub_has_all = 0
                WHERE end_s IS NULL
                """,
                (info.SerializeToString(),),
            )
        return self.all()[0]

    def _start(
        self, previous: ReportedCluster | None, since_s: float, saw_previous: bool
    ) -> tuple[float, Bookmark]:
        if previous is None:
            return 0.0, Bookmark()
        marks = [previous.start_event, self._read_until_event or self.events.last()]
        # Otherwise the events of this process's own start would go to the previous cluster.
        if saw_previous:
            marks.append(self.events.last(since_s))
        start_s = max(since_s, self._read_until_s, previous.start_s)
        return start_s, max(marks, key=self.events.position)

    def stop(self) -> None:
        with self.ledger:
            self.ledger.execute("UPDATE reported_clusters SET has_stopped = 1 WHERE end_s IS NULL")

    def confirm(self, number: int, cost_end_s: float, event: Bookmark, *, has_all: bool) -> None:
        with self.ledger:
            self.ledger.execute(
                """
                UPDATE reported_clusters
                SET hub_cost_end_s = ?, hub_event_id = ?, hub_event_serial = ?, hub_has_all = ?
                WHERE number = ?
                """,
                (cost_end_s, *event, has_all, number),
            )

    def doubt_all(self) -> None:
        """The hub has lost reports, and so may lack those of earlier clusters too."""
        with self.ledger:
            self.ledger.execute("UPDATE reported_clusters SET hub_has_all = 0")
