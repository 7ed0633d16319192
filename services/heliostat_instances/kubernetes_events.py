"""Chooses the Events that `kubectl describe raycluster` shows: decisions, and whatever is stuck."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import structlog

from heliostat.api.telemetry.v1 import telemetry_pb2, telemetry_pb2_grpc
from heliostat.errors import HeliostatError, RefusedError
from heliostat.model.fleet import STAND_IN_PREFIX, STAYING, Instance
from heliostat.model.provider import WaitReason
from heliostat.model.reason import Code, counted, duration
from heliostat.rpc.channel import Peer
from heliostat.wire.times import timestamp
from heliostat_instances.fleet_store import FleetStore
from heliostat_instances.providers.protocol import Notice, RecordsEvents

log = structlog.get_logger()

EVERY_S = 5.0
ASK_AGAIN_AFTER_REFUSAL_S = 60.0
STUCK_AFTER_S = 60.0
# Kubernetes deletes an Event after an hour.
REPEAT_AFTER_S = 1800.0
MAX_AT_ONCE = 10
MAX_NAMED = 3
# A decision reaches the history a moment after its time, or later if a service restarts.
_LOOK_BACK_S = 120.0
_ENDS_BY_ITSELF = (Code.UPSCALING_SPEED, Code.LAUNCH_STAGED, Code.SHORT_BACKLOG, Code.READ_ONLY)
_HOLDS = (Code.PAUSED, Code.OTHER_WRITER)
_NORMAL_WAITS = {WaitReason.GATED: "WaitingInQueue", WaitReason.PROVISIONING: "WaitingForNode"}


class KubernetesEvents:
    def __init__(
        self, provider: RecordsEvents, store: FleetStore, history: Peer, clock: Callable[[], float]
    ) -> None:
        self._provider = provider
        self._store = store
        self._history = history
        self._clock = clock
        self._started_s = clock()
        self._told_s: dict[object, float] = {}
        """By a decision's id, or by the subject of a lasting problem: when it was last told."""

    async def run(self) -> None:
        while True:
            await asyncio.sleep(EVERY_S)
            if not self._store.synced:
                continue
            try:
                await self._tell()
            except HeliostatError as error:
                log.debug("kubernetes_events_not_written", cause=str(error))
                if isinstance(error, RefusedError):
                    await asyncio.sleep(ASK_AGAIN_AFTER_REFUSAL_S)

    async def _tell(self) -> None:
        now_s = self._clock()
        self._told_s = {k: t for k, t in self._told_s.items() if now_s < t + REPEAT_AFTER_S}
        notices = [*await self._decisions(now_s), *self._problems(now_s)]
        untold = [each for each in notices if not self._told_s.keys() >= set(each[0])]
        for keys, notice in untold[:MAX_AT_ONCE]:
            await self._provider.record_event(notice)
            self._told_s |= dict.fromkeys(keys, now_s)

    async def _decisions(self, now_s: float) -> list[tuple[Sequence[object], Notice]]:
        found: list[tuple[Sequence[object], Notice]] = []
        for each in await self._untold(telemetry_pb2.EVENT_KIND_LAUNCH, now_s):
            message = f"Launching {counted(each.count, 'pod')} of {each.node_type}"
            # Each retry of a group that keeps failing would read as more pods.
            if each.node_type in self._store.fleet.backoffs:
                key, message = ("retry", each.node_type), f"{message}, which has failed lately"
            else:
                key = "launch", each.id
            found.append(([key], Notice("ScaledUp", f"{message}: {each.reason.message}")))
        alike: defaultdict[tuple[str, str], list[telemetry_pb2.Event]] = defaultdict(list)
        for each in await self._untold(telemetry_pb2.EVENT_KIND_REMOVAL, now_s):
            alike[each.node_type, each.reason.code].append(each)
        for (name, _), events in alike.items():
            message = f"Removing {_pods([each.instance_id for each in events], name)}"
            notice = Notice("ScaledDown", f"{message}: {events[0].reason.message}")
            found.append(([each.id for each in events], notice))
        for each in await self._untold(telemetry_pb2.EVENT_KIND_RESIZE, now_s):
            pod, message = each.instance_id, each.reason.message
            if each.decision_id:
                found.append(([each.id], Notice("GrowingPod", f"Growing {pod} {message}")))
            elif each.reason.code == Code.CANNOT_RESIZE:
                found.append(([each.id], Notice("CannotGrowPod", f"{pod}: {message}", True)))
        for each in await self._untold(telemetry_pb2.EVENT_KIND_UNMET, now_s):
            if each.reason.code not in _ENDS_BY_ITSELF:
                # It begins with the work's shape, as in "{1 GPU}: gpu is at its maximum of 4".
                work, message = each.reason.message.partition("}")[0], each.reason.message
                notice = Notice("WorkWaiting", f"No node for {each.count:,} x {message}", True)
                found.append(([(work, each.reason.code)], notice))
        return list({tuple(keys): (keys, notice) for keys, notice in found}.values())

    async def _untold(
        self, kind: telemetry_pb2.EventKind.ValueType, now_s: float
    ) -> list[telemetry_pb2.Event]:
        """Oldest first."""
        since = timestamp(max(self._started_s, now_s - _LOOK_BACK_S))
        request = telemetry_pb2.ListEventsRequest(kind=kind, start_time=since, page_size=1000)
        stub = telemetry_pb2_grpc.TelemetryServiceStub(self._history.channel)
        try:
            reply = await self._history.call(stub.ListEvents, request)
        except HeliostatError:
            # That the history is down is among the problems, which must still be told.
            return []
        return [each for each in reversed(reply.events) if each.id not in self._told_s]

    def _problems(self, now_s: float) -> Iterator[tuple[Sequence[object], Notice]]:
        fleet = self._store.fleet
        for problem in self._store.problems():
            yield [problem], Notice("ScalingProblem", problem, True)
        if (hold := self._store.write_guard.standing().hold) and hold.code in _HOLDS:
            yield [hold.code], Notice("NotScaling", hold.message, hold.code != Code.PAUSED)
        for name, backoff in fleet.backoffs.items():
            if now_s < backoff.retry_time_s + _LOOK_BACK_S:
                message = f"{name} failed to launch: {backoff.message}"
                yield [(Code.LAUNCH_FAILED, name)], Notice("LaunchFailed", message, True)
        stuck: defaultdict[tuple[str, WaitReason], list[Instance]] = defaultdict(list)
        for each in fleet.instances.unsettled.values():
            waited_s = now_s - (each.hindrance_time_s or now_s)
            if each.hindrance and each.state in STAYING and waited_s >= STUCK_AFTER_S:
                stuck[each.node_type, each.hindrance].append(each)
        for (name, hindrance), pods in stuck.items():
            first = min(pods, key=lambda each: each.hindrance_time_s or 0)
            waited = duration(now_s - (first.hindrance_time_s or 0))
            message = f"{_pods([x.id for x in pods], name)}, for {waited}: {first.provider_detail}"
            reason = _NORMAL_WAITS.get(hindrance)
            yield [(name, hindrance)], Notice(reason or "PodsStuck", message, reason is None)


def _pods(ids: Sequence[str], group: str) -> str:
    """As in "4 pods of gpu (a, b, c, ...)". A launch that has no pod yet has no name to give."""
    names = [each for each in ids if not each.startswith(STAND_IN_PREFIX)]
    listed = ", ".join(names[:MAX_NAMED]) + ", ..." * (len(names) > MAX_NAMED)
    return f"{counted(len(ids), 'pod')} of {group}" + (f" ({listed})" if listed else "")
