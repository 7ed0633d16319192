"""Runs a workload on real Ray, and watches its instances from outside the autoscaler."""

import asyncio
import json
import time
from pathlib import Path

from benchmarks.rig.cluster import Cluster, connect
from benchmarks.rig.contenders import Contender, Scenario, process_provider
from benchmarks.rig.programs import events
from benchmarks.rig.waiting import pause
from benchmarks.simulator_accuracy.cases import Case
from benchmarks.simulator_accuracy.run import Instance, Job, Run
from heliostat.model.provider import Phase
from heliostat_instances.providers.process.provider import ProcessProvider

POLL_S = 0.2
# The head's own processes are still loading when the driver has connected.
SETTLE_S = 3.0
_DRIVER = "benchmarks.simulator_accuracy.driver_main"


def run_on_ray(case: Case, contender: Contender, scenario: Scenario) -> Run:
    with contender.start(scenario) as autoscaler, connect(autoscaler, _DRIVER) as cluster:
        jobs, log = (autoscaler.head.folder / name for name in ("jobs.csv", "jobs.log"))
        case.write_jobs(jobs)
        log.touch()
        pause(SETTLE_S)
        start_s = time.time()
        cluster.tell_driver(json.dumps({"jobs": str(jobs), "start_s": start_s, "log": str(log)}))
        instances = _watch(case, cluster, process_provider(autoscaler.head), start_s)
        return Run(case.duration_s, instances, _read_jobs(log, start_s))


def _watch(
    case: Case, cluster: Cluster, provider: ProcessProvider, start_s: float
) -> list[Instance]:
    """An instance is billed until its autoscaler deletes it, even if its raylet has exited."""
    instances: dict[str, Instance] = {}
    while time.time() < start_s + case.duration_s:
        cluster.check_alive()
        observed = asyncio.run(provider.observe()).instances
        joined = {node.instance_id for node in cluster.live_nodes()}
        # What this look finds happened, on average, half way between it and the last.
        changed_s = time.time() - start_s - POLL_S / 2
        for each in observed:
            price = case.worker_types[each.node_type].price_per_hour
            new = Instance(each.node_type, price, each.create_time_s - start_s)
            instances.setdefault(each.id, new)
        kept = {each.id for each in observed if each.phase is not Phase.DELETING}
        for instance_id, instance in instances.items():
            if instance.join_s is None and instance_id in joined:
                instance.join_s = changed_s
            if instance.delete_s is None and instance_id not in kept:
                instance.delete_s = changed_s
        pause(POLL_S)
    return list(instances.values())


def _read_jobs(log: Path, start_s: float) -> list[Job]:
    submitted, started, ended = (
        {line["job"]: line["time_s"] - start_s for line in events(log, name)}
        for name in ("submitted", "started", "ended")
    )
    return [Job(time_s, started.get(job), ended.get(job)) for job, time_s in submitted.items()]
