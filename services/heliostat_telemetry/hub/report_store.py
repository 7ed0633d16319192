"""Stores reports, and keeps each cluster's condition up to date."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from heliostat.api.autoscaler.v1.autoscaler_pb2 import Status
from heliostat.api.hub.v1 import hub_pb2
from heliostat.api.hub.v1.report_pb2 import Explanations, Progress, ReportRequest, ReportResponse
from heliostat.api.telemetry.v1.cluster_info_pb2 import ClusterInfo
from heliostat.errors import InvalidInputError
from heliostat.storage import Database
from heliostat.wire.cost import read_step
from heliostat.wire.timeline import point_of
from heliostat.wire.times import duration, seconds, timestamp
from heliostat_telemetry.event_store import EventStore, Retention
from heliostat_telemetry.hub import slices
from heliostat_telemetry.hub.event_retention import EventRetention
from heliostat_telemetry.hub.explanation_store import ExplanationStore
from heliostat_telemetry.hub.ledger.store import HubLedger
from heliostat_telemetry.hub.status_summary import (
    has_current_counts,
    shortened,
    summarize,
    why_work_waits,
)
from heliostat_telemetry.timeline_store import Sample, TimelineStore

UNHEALTHY = hub_pb2.CLUSTER_CONDITION_UNHEALTHY
STUCK = hub_pb2.CLUSTER_CONDITION_STUCK
SILENT = hub_pb2.CLUSTER_CONDITION_SILENT
HEALTHY = hub_pb2.CLUSTER_CONDITION_HEALTHY
ENDED = hub_pb2.CLUSTER_CONDITION_ENDED
IS_REPORTING = f"condition IN ({UNHEALTHY}, {STUCK}, {HEALTHY})"

STUCK_AFTER_S = 600.0
SILENT_AFTER_INTERVALS = 4
# No call is on its way for longer. After that, an earlier `send_time` means a clock was set back.
OVERTAKING_S = 120.0
# A cluster that winds down has no savings or models left. Those of this long before it ends stay.
WIND_DOWN_S = 3600.0
_SILENCE = "it stopped reporting, and did not say that it was ending"
# A cluster's costs keep it for years, so one round of upkeep looks at only some of the clusters.
_SLICES_A_ROUND = 50
_IS_LONG_GONE = f"condition IN ({SILENT}, {ENDED}) AND condition_s < :before"
_TIME_SLACK_S = 1e-5


@dataclass(frozen=True, slots=True)
class Arrival:
    now_s: float
    interval_s: float
    """After which the cluster is asked to report again."""
    has_room: bool = True
    """Without room the timeline stops, since its growth would get the status refused too."""


class _Known(NamedTuple):
    sent_s: float
    accepted_s: float
    condition: int
    condition_s: float
    waiting_since_s: float | None


class ReportStore:
    """Not safe for use from two threads at once."""

    def __init__(self, database: Database, ledger: HubLedger, retention: Retention) -> None:
        self._database = database
        self._run = database.execute
        self._ledger = ledger
        self._events = EventStore(database, retention)
        self._explanations = ExplanationStore(database)
        self._retention = EventRetention(database, retention)
        self._timeline = TimelineStore(database)
        self._details_kept_s = retention.max_age_s
        self._details_below = slices.PAST_ALL_KEYS
        self._clusters_above = self._slices_pruned = 0

    def key_of(self, cluster: ClusterInfo) -> int | None:
        query = "SELECT key FROM clusters WHERE namespace = ? AND uid = ?"
        row = self._run(query, (cluster.namespace, cluster.uid)).fetchone()
        return None if row is None else int(row[0])

    def store(
        self, report: ReportRequest, arrival: Arrival, explanations: Explanations | None = None
    ) -> ReportResponse:
        """All of it or none. The report has been checked, and its `explanations` unpacked."""
        steps = [read_step(each, f"cost_steps[{n}]") for n, each in enumerate(report.cost_steps)]
        now_s = arrival.now_s
        with self._database:
            key = self.key_of(report.cluster) or self._add_cluster(report.cluster)
            is_current = self._take_state(key, report, arrival, explanations)
            progress = self.progress(key, report.ledger_id)
            if (steps or report.events) and self._has_all_before(key, report, progress):
                self._take_events(key, report, progress, now_s)
                try:
                    if steps:
                        self._ledger.store(key, report.ledger_id, steps, report.currency, now_s)
                except InvalidInputError as error:
                    raise InvalidInputError(f"cost_steps: {error}") from error
                progress = self.progress(key, report.ledger_id)
            (parts,) = self._run(
                "SELECT count(*) FROM details WHERE cluster = ? AND part IN ('savings', 'models')",
                (key,),
            ).fetchone()
        return ReportResponse(
            progress=progress,
            hourly_from_time=timestamp(self._ledger.hourly_from_s(now_s)),
            report_interval=duration(arrival.interval_s),
            explanations_digest=self._explanations.digest(key),
            wants_everything=parts < 2 or not is_current,
        )

    def mark_silent(self, now_s: float, excused: Collection[str | None] = ()) -> None:
        """But for the clusters of the `excused` namespaces."""
        with self._database:
            self._run(
                f"""
                UPDATE reports SET condition = {SILENT}, condition_s = last_s, problem = ?
                WHERE {IS_REPORTING} AND due_s < ?
                    AND namespace NOT IN (SELECT value FROM json_each(?))
                """,
                (_SILENCE, now_s, json.dumps(list(excused))),
            )

    def prune_events(self, now_s: float) -> bool:
        """Drop one batch. Returns whether there may be more to drop."""
        with self._database:
            return self._retention.prune(now_s)

    def prune_details(self, now_s: float) -> bool:
        """The same, of old timelines and of what the clusters that are long gone last reported."""
        with self._database:
            keys = slices.with_details(self._database, self._details_below)
            self._timeline.prune(now_s - self._details_kept_s, keys)
            self._run(
                f"""
                DELETE FROM details WHERE cluster IN (
                    SELECT cluster FROM reports NOT INDEXED
                    WHERE cluster {slices.IN_KEYS} AND {_IS_LONG_GONE}
                )
                """,
                {"keys": str(keys), "before": now_s - self._details_kept_s},
            )
        self._details_below = keys[-1] if keys else slices.PAST_ALL_KEYS
        return bool(keys)

    def prune_clusters(self, now_s: float) -> bool:
        """The same, of the names of those that have no costs or events left."""
        with self._database:
            rows = self._run(
                f"""
                SELECT cluster, {_IS_LONG_GONE}
                    AND NOT EXISTS (SELECT 1 FROM events WHERE cluster = reports.cluster)
                    AND NOT EXISTS (
                        SELECT 1 FROM ledgers WHERE cluster = reports.cluster AND last_us NOT NULL
                    )
                FROM reports WHERE cluster > :above ORDER BY cluster LIMIT {slices.SLICE_ROWS}
                """,
                {"above": self._clusters_above, "before": now_s - self._details_kept_s},
            ).fetchall()
            keys = [(key,) for key, has_nothing_left in rows if has_nothing_left]
            tables = ("reports", "details", "timeline", "event_cursors", "cluster_bytes", "ledgers")
            for table in tables:
                self._database.executemany(f"DELETE FROM {table} WHERE cluster = ?", keys)
            self._database.executemany("DELETE FROM clusters WHERE key = ?", keys)
        self._clusters_above = rows[-1][0] if rows else 0
        # A slice that had some to drop is not counted, since more are likely to follow.
        self._slices_pruned = self._slices_pruned + (not keys) if rows else _SLICES_A_ROUND
        if is_done := self._slices_pruned >= _SLICES_A_ROUND:
            self._slices_pruned = 0
        return not is_done

    def _add_cluster(self, cluster: ClusterInfo) -> int:
        added = self._run(
            "INSERT INTO clusters (uid, namespace, name) VALUES (?, ?, ?)",
            (cluster.uid, cluster.namespace, cluster.name),
        )
        return int(added.lastrowid or 0)

    def _take_state(
        self, key: int, report: ReportRequest, arrival: Arrival, explanations: Explanations | None
    ) -> bool:
        """All that a later report replaces: names, condition, status and the other parts.

        A sender sends only what has changed, so this returns whether the hub now has what the
        sender takes it to have.
        """
        now_s = arrival.now_s
        # A sample reaches back to the report before it, unless the cluster has been away since.
        (sampled_from_s,) = self._run(
            f"SELECT accepted_s FROM reports WHERE cluster = ? AND {IS_REPORTING} AND due_s >= ?",
            (key, now_s),
        ).fetchone() or (now_s - 1,)
        known = _Known(
            *self._run(
                f"""
                INSERT INTO reports
                    (cluster, namespace, first_s, last_s, due_s, condition, condition_s)
                VALUES (:key, :namespace, :now, :now, :due, {HEALTHY}, :now)
                ON CONFLICT DO UPDATE SET due_s = :due,
                    -- Late costs of a cluster that has ended are no sign of life.
                    last_s = iif(condition = {ENDED} AND :goodbye, last_s, :now)
                RETURNING {", ".join(_Known._fields)}
                """,
                {
                    "key": key,
                    "namespace": report.cluster.namespace,
                    "goodbye": report.goodbye,
                    "now": now_s,
                    "due": now_s + SILENT_AFTER_INTERVALS * arrival.interval_s,
                },
            ).fetchone()
        )
        sent_s = seconds(report.send_time) if report.HasField("send_time") else now_s
        if sent_s < known.sent_s and 0 <= now_s - known.accepted_s < OVERTAKING_S:
            return False
        self._take_names(key, report.cluster)
        self._take_details(key, report, now_s)
        status = self._status_of(key, report)
        self._take_condition(key, report, status, known, sent_s, now_s)
        has_ended = known.condition == ENDED and report.goodbye
        if arrival.has_room and not has_ended and has_current_counts(status, sent_s):
            self._timeline.add([Sample.of(point_of(status), sampled_from_s, now_s)], key)
        self._explanations.take(key, report.explanations, explanations, now_s)
        return known.condition != ENDED or report.goodbye

    def _take_names(self, key: int, cluster: ClusterInfo) -> None:
        self._run(
            """
            UPDATE clusters SET (name, owner_kind, owner_name, team) = (?2, ?3, ?4, ?5)
            WHERE key = ?1 AND (name, owner_kind, owner_name, team) != (?2, ?3, ?4, ?5)
            """,
            (key, cluster.name, cluster.owner_kind, cluster.owner_name, cluster.team),
        )

    def _status_of(self, key: int, report: ReportRequest) -> Status:
        if report.HasField("status"):
            return report.status
        query = "SELECT body FROM details WHERE cluster = ? AND part = 'status'"
        stored = self._run(query, (key,)).fetchone()
        return Status.FromString(stored[0]) if stored else Status(healthy=True)

    def _take_condition(
        self,
        key: int,
        report: ReportRequest,
        status: Status,
        known: _Known,
        sent_s: float,
        now_s: float,
    ) -> None:
        waits = why_work_waits(status, sent_s)
        was_away = known.condition in (SILENT, ENDED)
        waiting_since_s = None if was_away else known.waiting_since_s
        waiting_since_s = (waiting_since_s or now_s) if waits else None
        condition, problem = HEALTHY, ""
        if report.goodbye:
            condition = ENDED
        elif not status.healthy:
            condition, problem = UNHEALTHY, shortened(status.problem) or "it gives no cause"
        elif waiting_since_s is not None and now_s - waiting_since_s >= STUCK_AFTER_S:
            condition, problem = STUCK, waits
        summary = summarize(status)
        summary.waiting_reason = waits
        self._run(
            """
            UPDATE reports SET sent_s = ?, accepted_s = ?, condition = ?, condition_s = ?,
                problem = ?, waiting_since_s = ?, version = ?, cost_per_hour = ?, summary = ?
            WHERE cluster = ?
            """,
            (
                sent_s,
                now_s,
                condition,
                known.condition_s if condition == known.condition else now_s,
                problem,
                waiting_since_s,
                report.version,
                status.cost.per_hour,
                summary.SerializeToString(),
                key,
            ),
        )

    def _take_details(self, key: int, report: ReportRequest, now_s: float) -> None:
        savings = report.savings
        largest = max((each.per_month for each in savings.savings), default=0)
        count = len(savings.savings) + savings.omitted
        figures = {
            "status": (1, 0, 0, False),
            "savings": (count, savings.per_month, largest, savings.estimated),
            "models": (len(report.models.records), 0, 0, False),
        }
        for part, (items, *amounts) in figures.items():
            names = {"key": key, "part": part, "earlier": f"earlier {part}", "now": now_s}
            if report.HasField(part):  # type: ignore[arg-type]
                if not items:
                    self._run(
                        "UPDATE OR REPLACE details SET part = :earlier "
                        "WHERE cluster = :key AND part = :part AND items > 0",
                        names,
                    )
                self._run(
                    """
                    INSERT INTO details VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8)
                    ON CONFLICT DO UPDATE SET
                        (received_s, items, per_month, largest_per_month, estimated, body)
                        = (?3, ?4, ?5, ?6, ?7, ?8)
                    WHERE items > 0 OR ?4 > 0 OR body != ?8
                    """,
                    (key, part, now_s, items, *amounts, getattr(report, part).SerializeToString()),
                )
            if report.goodbye:
                self._run(
                    f"""
                    UPDATE OR REPLACE details SET part = :part
                    WHERE cluster = :key AND part = :earlier AND EXISTS (
                        SELECT 1 FROM details WHERE cluster = :key AND part = :part
                            AND items = 0 AND received_s > :now - {WIND_DOWN_S}
                    )
                    """,
                    names,
                )

    def progress(self, key: int, ledger_id: str) -> Progress:
        query = "SELECT last_event_id FROM event_cursors WHERE cluster = ? AND ledger_id = ?"
        (last_event_id,) = self._run(query, (key, ledger_id)).fetchone() or ("",)
        cost_end_s = self._ledger.cost_end_s(key, ledger_id)
        return Progress(last_event_id=last_event_id, cost_end_time=timestamp(cost_end_s))

    def _has_all_before(self, key: int, report: ReportRequest, held: Progress) -> bool:
        """The hub can be ahead of `continues_from`, if the sender missed an answer."""
        expected = report.continues_from
        if seconds(held.cost_end_time) < seconds(expected.cost_end_time) - _TIME_SLACK_S:
            return False
        event_id = expected.last_event_id
        return event_id in ("", held.last_event_id) or self._events.has(event_id, key)

    def _take_events(self, key: int, report: ReportRequest, held: Progress, now_s: float) -> None:
        if not report.events:
            return
        # An event from a clock that runs ahead would otherwise top every list and never expire.
        added = self._events.insert(report.events, key, latest_s=now_s)
        self._retention.added(key, report.cluster.namespace, added)
        # A late copy of an earlier report must not move the cursor back.
        if added or report.continues_from.last_event_id == held.last_event_id:
            self._run(
                "REPLACE INTO event_cursors VALUES (?, ?, ?)",
                (key, report.ledger_id, report.events[-1].id),
            )
