"""A hub serves absurd defaults to the real services, while work runs and the services crash.

The fault simulation's invariants watch every scene, so a busy node that is drained fails it.
"""

import asyncio

import pytest
import yaml

from heliostat.api.hub.v1.relay_pb2 import GetDefaultPolicyResponse
from heliostat.model.hardware import Hardware
from heliostat.providers import KUBERAY_PROVIDER
from heliostat_instances.hub_defaults import KeptPolicy
from heliostat_sim.ray.jobs import JobKind, Work
from tests.faults.clusters import TIMERS, UNITS
from tests.faults.levers import shrunk_constants
from tests.faults.world import Scene, run_seed
from tests.support.values import bundle, node_type, on_provider, spec_of

# By the card, the two types cost about the same. Only a hub could make either worth moving to.
TYPES = (
    node_type("cheap", {"CPU": UNITS}, 6, hardware=Hardware(cpus=2, memory_gib=16)),
    node_type("dear", {"CPU": UNITS}, 6, hardware=Hardware(cpus=4, memory_gib=1)),
)
SERVED = (
    {"rates": {"cpu": 0, "memory_gib": 0}},
    {"rates": {"cpu": 1e9}, "optimize_for": "cost"},
    {"rates": {"cpu": 0, "memory_gib": 1e9}, "optimize_for": "speed"},
    {"rates": {"multiplier": 1e-9}, "over_maximum_deadline_s": 0, "shrink_without_drain": True},
    {"rates": {"cpu": "many"}},
)


def serve(world, text):
    reply = GetDefaultPolicyResponse(policy=text, hub_address="hub:7464")
    world.network.telemetry_replies["GetDefaultPolicy"] = reply.SerializeToString()


@pytest.mark.parametrize("seed", range(6))
def test_no_work_is_lost(seed):
    jobs, kept = [], set()

    async def scene(world):
        draw, [deployment] = world.random, world.deployments
        for machine in (*world.cloud.model.add("cheap", 2), *world.cloud.model.add("dear", 1)):
            kind = draw.choice((JobKind.TASK, JobKind.REPLICA))
            work = Work((bundle({"CPU": UNITS}),), 60, kind)
            jobs.append(world.simulation.ray.submit(work, on=machine))
        for policy in draw.sample(SERVED, len(SERVED)):
            serve(world, yaml.safe_dump(policy))
            jobs.append(world.simulation.ray.submit(Work((bundle({"CPU": UNITS}),), 10)))
            await asyncio.sleep(draw.uniform(6, 16))
            kept.add(KeptPolicy(deployment.state_dir).load())
            if draw.random() < 0.3:
                deployment.kill(service := draw.choice(("instances", "autoscaler")))
                await asyncio.sleep(1)
                deployment.start(service)
        serve(world, "{}")

    limit = {"max_price_per_hour": 2.0} if seed % 2 else {}
    spec = spec_of(*TYPES, idle_timeout_s=4, over_maximum_deadline_s=0, **TIMERS, **limit)
    with shrunk_constants():
        trace = run_seed(seed, True, Scene(on_provider(spec, KUBERAY_PROVIDER), scene))
    print(*trace.lines, sep="\n")
    assert trace.violations == []
    assert [name for name in trace.counts if "allowed" in name or "closed" in name] == []
    assert all(each.end_s and not each.interruptions for each in jobs)
    assert len(kept - {None}) == len(SERVED) - 1
