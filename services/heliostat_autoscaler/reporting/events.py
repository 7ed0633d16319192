"""Puts each decision in the log, and sends it to the telemetry service and to Ray's drivers."""

import structlog

from heliostat.api.telemetry.v1 import telemetry_pb2
from heliostat.feeds.events import EventSink
from heliostat.model.plan import Unmet
from heliostat.model.reason import Reason
from heliostat.observability.tracing import current_traceparent
from heliostat.shadow.values import ShadowFinding
from heliostat.words.holds import why_unmet
from heliostat_autoscaler.latest_round import Decision
from heliostat_autoscaler.reporting.driver_log import DriverLines

log = structlog.get_logger()

REPEAT_UNMET_AFTER_S = 1800.0
STILL_WAITING = " (still waiting)"


class EventReporter:
    def __init__(self, events: EventSink, drivers: DriverLines) -> None:
        self._events = events
        self._drivers = drivers
        self._announced_s: dict[tuple[str, str], float] = {}

    def applied(self, decision: Decision) -> None:
        plan = decision.plan
        self._drivers.applied(plan)
        log.info("plan_applied", decision_id=decision.id, summary=plan.summary.message)
        shared = {"decision_id": decision.id, "traceparent": current_traceparent()}
        for name, hosts, reason in plan.launches:
            log.info("launch", node_type=name, hosts=hosts, detail=reason.message)
            kind = telemetry_pb2.EVENT_KIND_LAUNCH
            self._events.emit(kind, reason, decision.time_s, node_type=name, count=hosts, **shared)
        for instance_id, name, reason, _ in plan.removals:
            fields = {"instance_id": instance_id, "node_type": name, "count": 1, **shared}
            self._events.emit(telemetry_pb2.EVENT_KIND_REMOVAL, reason, decision.time_s, **fields)
        for instance_id, name, reason in plan.resizes:
            log.info("resize", instance_id=instance_id, detail=reason.message)
            fields = {"instance_id": instance_id, "node_type": name, "count": 1, **shared}
            self._events.emit(telemetry_pb2.EVENT_KIND_RESIZE, reason, decision.time_s, **fields)

    def differs(self, finding: ShadowFinding) -> None:
        assert finding.reason is not None
        message = f"{finding.reason.message}; {finding.price_per_hour:+,.2f} an hour"
        log.info("shadow_difference", code=str(finding.reason.code), detail=message)
        name, hosts = next(iter((finding.ours or finding.theirs).items()))
        self._events.emit(
            telemetry_pb2.EVENT_KIND_SHADOW,
            finding.reason._replace(message=message),
            finding.time_s,
            node_type=name,
            instance_id=finding.instance_id,
            count=abs(hosts),
        )

    def unmet(self, decision: Decision, hold: Reason | None) -> None:
        """Announce demand when it begins to wait for some cause, and then every half hour."""
        waiting: dict[tuple[str, str], list[Unmet]] = {}
        for each in decision.plan.unmet:
            waiting.setdefault(
                (each.description, why_unmet(each, decision.plan, hold).code), []
            ).append(each)
        for key, alike in waiting.items():
            last_s = self._announced_s.get(key)
            if last_s is None or decision.time_s >= last_s + REPEAT_UNMET_AFTER_S:
                self._announced_s[key] = decision.time_s
                first, count = alike[0], sum(each.copies for each in alike)
                reason = first.reason._replace(
                    message=f"{first.description}: {why_unmet(first, decision.plan, hold).message}"
                    + STILL_WAITING * (last_s is not None)
                )
                log.info("demand_unmet", code=str(reason.code), count=count, detail=reason.message)
                kind = telemetry_pb2.EVENT_KIND_UNMET
                self._events.emit(kind, reason, decision.time_s, count=count)
        self._announced_s = {key: self._announced_s[key] for key in waiting}
        self._drivers.round_ended()
