"""What a busy cluster of 25 nodes, four node types and four jobs sends to a hub."""

import functools
import time
import uuid
from collections.abc import Iterable

from heliostat.api.autoscaler.v1 import autoscaler_pb2, explanation_pb2, plan_pb2, savings_pb2
from heliostat.api.autoscaler.v1.chain_pb2 import Chain, Step
from heliostat.api.hub.v1 import report_pb2
from heliostat.api.instances.v1.instances_pb2 import Instance
from heliostat.api.reason.v1.reason_pb2 import Reason
from heliostat.api.state.v1.holders_pb2 import Holder, Job
from heliostat.api.telemetry.v1 import cost_pb2, telemetry_pb2
from heliostat.api.telemetry.v1.cluster_info_pb2 import ClusterInfo
from heliostat.explain.clock_marks import pack
from heliostat.wire.cost import write_range
from heliostat.wire.times import timestamp

HOUR_S = 3600
NAMESPACES = 40
EVENTS_A_REPORT = 2
SAVINGS_EVERY = 10
NODES, JOBS = 25, 4
A_NODE, A_JOB = "raycluster-worker-0", "raysubmit_0"
_MARK = "0123456789abcdef"
NODE_TYPES = ("cpu-workers", "high-memory-workers", "gpu-l4-workers", "gpu-a100-workers")
_IDLE = (cost_pb2.ACTIVITY_STARTING, cost_pb2.ACTIVITY_IDLE_TIMEOUT, cost_pb2.ACTIVITY_IDLE_UNUSED)
_SENTENCE = '5 of 14 tasks (1 CPU each) wait: node type "cpu-workers" is at its maximum of 6 nodes'


class Cluster:
    def __init__(self, number: int) -> None:
        namespace = f"team-{number % NAMESPACES}"
        self.info = ClusterInfo(
            uid=str(uuid.uuid4()),
            namespace=namespace,
            name=f"job-{number}-raycluster",
            owner_kind="RayJob",
            owner_name=f"job-{number}",
            team=namespace,
        )
        self.progress = report_pb2.Progress()
        self._ledger_id = uuid.uuid4().hex
        self._reports = number

    def usual_report(self) -> report_pb2.ReportRequest:
        self._reports += 1
        now_s = time.time()
        report = self._report([now_s] * EVENTS_A_REPORT, [now_s // HOUR_S * HOUR_S], now_s)
        report.explanations.CopyFrom(_explanations(self._reports % 2))
        report.explanations.check_time.CopyFrom(report.send_time)
        if self._reports % SAVINGS_EVERY == 0:
            report.savings.CopyFrom(SAVINGS)
            report.models.SetInParent()
        return report

    def day_of_backlog(self, events: int) -> report_pb2.ReportRequest:
        now_s = time.time()
        hours = [(now_s // HOUR_S - ago) * HOUR_S for ago in range(24, -1, -1)]
        times = [now_s - 86_400 * (1 - n / events) for n in range(events)]
        return self._report(times, hours, now_s)

    def _report(
        self, event_times_s: Iterable[float], hours_s: Iterable[float], now_s: float
    ) -> report_pb2.ReportRequest:
        return report_pb2.ReportRequest(
            cluster=self.info,
            ledger_id=self._ledger_id,
            version="0.2.0",
            send_time=timestamp(now_s),
            status=_STATUS,
            events=map(_event, event_times_s),
            cost_steps=[self._step(each, now_s) for each in hours_s if now_s - each > 1],
            continues_from=self.progress,
        )

    def _step(self, start_s: float, now_s: float) -> report_pb2.CostStep:
        end_s = min(start_s + HOUR_S, now_s)
        hours = (end_s - start_s) / HOUR_S
        step = report_pb2.CostStep(
            range=write_range(start_s, start_s + HOUR_S), covered=[write_range(start_s, end_s)]
        )
        for number, name in enumerate(NODE_TYPES):
            busy = cost_pb2.ACTIVITY_BUSY
            for activity, nodes in ((busy, 4), *((each, 0.5) for each in _IDLE)):
                used = nodes * hours
                step.entries.add(node_type=name, activity=activity, node_hours=used, cost=used)
            for job in (number, (number + 1) % len(NODE_TYPES)):
                step.charges.add(
                    node_type=name,
                    activity=busy,
                    job=f"raysubmit_{self.info.uid[:8]}{job}",
                    team=self.info.team,
                    node_hours=2 * hours,
                    cost=2 * hours,
                    cpu_hours=16 * hours,
                )
        return step


def _event(time_s: float) -> telemetry_pb2.Event:
    unique = uuid.uuid4().hex
    return telemetry_pb2.Event(
        id=unique,
        time=timestamp(time_s),
        kind=telemetry_pb2.EVENT_KIND_INSTANCE,
        reason=Reason(code="JOINED", message=_SENTENCE),
        decision_id=unique[:12],
        node_type=NODE_TYPES[0],
        instance_id=f"raycluster-cpu-workers-worker-{unique[-5:]}",
    )


@functools.cache
def _explanations(variant: int) -> report_pb2.PackedExplanations:
    """Tasks come and go, so each report has other explanations than the one before."""
    now = timestamp(time.time() + variant)
    reason = Reason(code="BUSY", message="tasks or actors are running on the node")
    found = report_pb2.Explanations(time=now, mark=_MARK)

    def holder(node: str) -> explanation_pb2.PricedHolder:
        since = f"{time.time():.6f}"
        job = Job(id="01000000", name=A_JOB, start_time=now)
        tasks = Holder(node_id=uuid.uuid4().hex * 2, job=job, class_name="train", since_time=now)
        tasks.resources.update({"CPU": 4, "GPU": 1})
        return explanation_pb2.PricedHolder(
            holder=tasks,
            message=f"4 tasks of function train, from job {A_JOB}; the first started "
            f"{_MARK}(since {since}) ago; 4 of 16 CPUs; {_MARK}(cost {since} 0.25) so far",
            instance_id=node,
            cost_per_hour=0.25,
            cost_so_far=1,
            accrual_per_hour=0.25,
        )

    for name in (f"{A_NODE[:-1]}{number}" for number in range(NODES)):
        node = found.nodes.nodes.add(id=name, state="busy", reason=reason, start_time=now)
        node.share_used, node.cost_per_hour, node.cost_so_far = 0.8, 1, 4
        for resource in ("CPU", "GPU", "memory", "object_store_memory"):
            node.usage[resource].used, node.usage[resource].total = 4, 16
        instance = Instance(id=name, reason=reason, resources={"CPU": 16, "GPU": 4})
        for field in ("create_time", "state_time", "allocate_time", "join_time"):
            getattr(instance, field).CopyFrom(now)
        answer = autoscaler_pb2.ExplainResponse(
            instance_id=name,
            summary=_SENTENCE,
            plan=plan_pb2.Plan(kept=[plan_pb2.Kept(instance_id=name, reason=reason)]),
            instance=instance,
            chains=[Chain(steps=[Step(reason=reason)] * 2)],
            holders=[holder(name) for _ in range(JOBS)],
        )
        found.of_nodes[name].CopyFrom(answer)
    for name in (f"{A_JOB[:-1]}{number}" for number in range(JOBS)):
        found.jobs.jobs.add(name=name, start_time=now, cost_per_hour=5, resources={"CPU": 100})
        work = found.of_jobs[name].work.add(name=name, message=_SENTENCE, cost_per_hour=5)
        work.holders.extend(holder(A_NODE) for _ in range(20))
        work.waiting.add(chain={"steps": [{"time": now, "reason": {"message": _SENTENCE}}] * 4})
    found.nodes.total = NODES
    return pack(found)


def _status() -> autoscaler_pb2.Status:
    status = autoscaler_pb2.Status(healthy=True, rounds=5000, provider_type="kuberay")
    status.last_good_round_time.GetCurrentTime()
    status.cost.per_hour, status.cost.idle_per_hour, status.cost.idle_share = 22, 4, 4 / 22
    for name in NODE_TYPES:
        status.node_types.add(
            name=name, busy=5, idle=1, max_workers=6, configured=True, cost_per_hour=5.5
        )
        status.demand.add(kind=plan_pb2.DEMAND_KIND_REQUEST, description="{1 CPU}", count=14)
        status.plan.kept_totals.add(code="BUSY", hosts=5, price_per_hour=5)
        status.plan.notes.add(code="NOTE", message=_SENTENCE)
    for name in ("CPU", "GPU", "memory", "object_store_memory", "accelerator_type:L4"):
        status.usage[name].used, status.usage[name].total = 100, 200
    status.plan.create_time.GetCurrentTime()
    status.plan.summary.message = _SENTENCE
    status.warnings.extend([_SENTENCE] * 2)
    return status


_STATUS = _status()
SAVINGS = savings_pb2.ListSavingsResponse(
    savings=[
        savings_pb2.Saving(
            kind="idle_timeout",
            summary=_SENTENCE,
            per_month=100,
            evidence=[_SENTENCE] * 3,
            steps=[savings_pb2.SavingStep(text=_SENTENCE, config=_SENTENCE)],
        )
    ]
    * 3,
    per_month=300,
)
