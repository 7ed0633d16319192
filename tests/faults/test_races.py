"""The races that could end work, each played at its worst moment against the real services.

The fault simulation's invariants watch every scene, so lost work or a leak fails it.
"""

import asyncio
import math
from collections import Counter

import pytest

from heliostat.api.autoscaler.v1.autoscaler_pb2 import PauseRequest
from heliostat.api.autoscaler.v1.autoscaler_pb2_grpc import AutoscalerServiceStub
from heliostat.model.fleet import Fleet
from heliostat.model.provider import Phase, WaitReason
from heliostat.planner.demand.backlog import LONG_WAIT_S
from heliostat.providers import KUBERAY_PROVIDER
from heliostat.wire.times import duration
from heliostat_sim.ray.jobs import JobKind, Work
from tests.faults.check_work_safety import CLOSED, LATE_JOIN
from tests.faults.cloud import PROBE_FAILS_AFTER_S
from tests.faults.clusters import HOSTS, RESOURCE, TIMERS, UNITS, with_type
from tests.faults.coverage import above_ceiling
from tests.faults.random_streams import SOUND, Fate
from tests.faults.world import Scene, run_seed
from tests.support.values import bundle, node_type, on_provider, spec_of

START_TIMEOUT_S = TIMERS["start_timeout_s"]
GRACE_S = 30

on_each_provider = pytest.mark.parametrize("provider", [KUBERAY_PROVIDER, "aws"])


def kind(name, replicas):
    size = HOSTS[name]
    return node_type(name, {RESOURCE[name]: UNITS}, replicas * size, 1.0, hosts_per_replica=size)


def play(scene, provider=KUBERAY_PROVIDER, allowed=(), types=None, **policy):
    spec = spec_of(
        *types or (kind("cheap", 1), kind("slice", 1)), idle_timeout_s=4, **TIMERS | policy
    )
    trace = run_seed(0, True, Scene(on_provider(spec, provider), scene))
    print(*trace.lines, sep="\n")
    assert trace.violations == []
    assert [name for name in trace.counts if name.startswith("allowed")] == list(allowed)
    return trace


def submit(world, duration_s, name="cheap", on=None):
    return world.simulation.ray.submit(Work((bundle({RESOURCE[name]: 1}),), duration_s), on=on)


async def until(condition):
    for _ in range(6000):
        if outcome := condition():
            return outcome
        await asyncio.sleep(0.05)
    raise TimeoutError("it has not happened in five simulated minutes")


async def launch_that_hangs(world, hindrance):
    """A machine that is bought for a job, and whose boot stops there."""
    model, job = world.cloud.model, submit(world, 20)
    machine = await until(lambda: model.machines.get("cheap-1"))
    if hindrance is None:
        await until(lambda: machine.phase is Phase.UP)
    model.hold(machine.id, hindrance or WaitReason.NONE)
    return machine, job


def start_ray(world, machine):
    """If its container still can."""
    if machine.phase in (Phase.PENDING, Phase.UP):
        world.cloud.model.hold(machine.id, None)
        world.cloud.model.restart_ray(machine.id)


def when_its_removal_is_sent(world, machine, after_s, action):
    def sent(write):
        if any(machine.id in group.remove for group in write.change.groups.values()):
            world.simulation.timeline.after(after_s, action)

    world.on_write_sent.append(sent)


@on_each_provider
@pytest.mark.parametrize(("after_s", "is_kept"), [(0.001, True), (0.1, False)])
def test_machine_that_starts_during_its_cancellation_loses_no_work(provider, after_s, is_kept):
    """It tries just before the write arrives, or between that and the operator's deletion."""

    async def scene(world):
        machine, job = await launch_that_hangs(world, WaitReason.IMAGE_PULL)
        when_its_removal_is_sent(world, machine, after_s, lambda: start_ray(world, machine))
        await until(lambda: job.is_running)
        assert (machine.id in job.instances.values()) == is_kept

    play(scene, provider)


@on_each_provider
def test_node_that_joins_after_the_last_poll_and_its_timeout_is_kept(provider):
    async def scene(world):
        machine, job = await launch_that_hangs(world, None)

        def join_as_the_last_pass_begins(process, observation, read_s):
            if world.now_s > machine.create_s + START_TIMEOUT_S + 0.1 and not machine.nodes:
                start_ray(world, machine)

        world.on_observed.append(join_as_the_last_pass_begins)
        await until(lambda: job.end_s)
        assert (job.start_s, job.interruptions) == (machine.join_s, 0)

    assert play(scene, provider).counts["instance DELETING: LAUNCH_FAILED"] == 1


@on_each_provider
def test_late_node_that_a_restarted_head_does_not_list_yet_is_kept(provider):
    async def scene(world):
        machine, _ = await launch_that_hangs(world, None)
        await asyncio.sleep(machine.create_s + START_TIMEOUT_S - 3 - world.now_s)
        start_ray(world, machine)
        world.gcs.restart(keeps_keys=True)
        world.cloud.model.restart_ray("head")
        world.simulation.ray.set_listed(machine.id, False)
        await asyncio.sleep(10)
        assert machine.phase is Phase.UP
        world.simulation.ray.set_listed(machine.id, True)

    play(scene, provider)


@on_each_provider
def test_machine_that_never_joins_ends_at_its_timeout_however_slow_the_operator(provider):
    async def scene(world):
        world.cloud.lag_s = 10
        machine, _ = await launch_that_hangs(world, None)
        await until(lambda: machine.phase is not Phase.UP)
        assert world.now_s - machine.create_s == pytest.approx(START_TIMEOUT_S + 1, abs=1)
        await until(lambda: machine.gone_s)

    play(scene, provider)


def test_node_that_joins_while_its_deletion_is_on_its_way_counts_towards_the_ceiling():
    async def scene(world):
        machine, _ = await launch_that_hangs(world, None)
        when_its_removal_is_sent(world, machine, 0.001, lambda: start_ray(world, machine))
        await until(lambda: machine.gone_s)

    counts = play(scene, allowed=[LATE_JOIN]).counts
    assert above_ceiling(counts, seeds=1000) == []
    assert above_ceiling(sum([counts] * 3, Counter()), seeds=1000) != []


@pytest.mark.parametrize("trouble", [None, "crash", "pause"])
def test_host_that_refuses_its_drain_finishes_its_work_and_the_replica_is_made_whole(trouble):
    async def scene(world):
        first, second = world.cloud.model.add("slice")
        jobs, deployment = [], world.deployments[0]

        def land_work(node, *_):
            if node.instance_id == second and not jobs:
                jobs.append(submit(world, 2 * PROBE_FAILS_AFTER_S, "slice", on=second))

        world.gcs.before_drain.append(land_work)
        (job,) = await until(lambda: jobs)
        if trouble == "pause":
            peer = deployment.peer("autoscaler")
            request = PauseRequest(duration=duration(3 * PROBE_FAILS_AFTER_S))
            await peer.call(AutoscalerServiceStub(peer.channel).Pause, request)
        elif trouble == "crash":
            deployment.kill("instances")
            deployment.delete_journal()
            await asyncio.sleep(1)
            deployment.start("instances")
        await until(lambda: job.end_s)
        assert job.interruptions == 0
        assert len(world.cloud.model.machines[first].nodes) == 2
        assert len(world.cloud.model.history) == 3

    play(scene)


def restart_the_service(world):
    world.loop.call_later(GRACE_S / 2, world.deployments[0].restart, "instances")


def crash_before_the_answer(world):
    deployment = world.deployments[0]
    deployment.kill("instances")
    world.loop.call_later(0.1, deployment.start, "instances")


@pytest.mark.parametrize("name", ["cheap", "slice"])
@pytest.mark.parametrize("trouble", [None, restart_the_service, crash_before_the_answer, "lost"])
def test_evicted_node_ends_at_the_deadline_that_ray_was_given(name, trouble):
    async def scene(world):
        model, deadlines_s = world.cloud.model, []
        machines = [model.machines[each] for each in model.add(name)]
        for machine in machines:
            submit(world, 200, name, on=machine.id)

        def drained(node, may_refuse, deadline_s):
            deadlines_s.append(deadline_s)
            if len(deadlines_s) == 1 and callable(trouble):
                trouble(world)

        def lose_the_first_reply(link, *_):
            return Fate(back_s=None, breaks_s=0.2) if link == "drain" and not deadlines_s else SOUND

        world.gcs.before_drain.append(drained)
        if trouble == "lost":
            world.chance.fate = lose_the_first_reply
        world.configure(with_type(world.simulation.spec, kind(name, 0)))
        await until(lambda: deadlines_s)
        assert deadlines_s[0] == pytest.approx(world.now_s + GRACE_S, abs=0.1)
        await until(lambda: machines[0].phase is Phase.DELETING)
        assert deadlines_s == [deadlines_s[0]] * len(machines)
        assert 0 <= world.now_s - deadlines_s[0] < 1.5

    evicted = ["allowed: evicted at the deadline that Ray was given"]
    play(scene, allowed=evicted, over_maximum_deadline_s=2, node_grace_s=GRACE_S)


@pytest.mark.slow
def test_services_close_nodes_for_starved_work_but_not_the_one_with_an_actor():
    async def scene(world):
        ray = world.simulation.ray
        [with_actor] = world.cloud.model.add("cheap")
        world.cloud.model.add("cheap", 2)
        ray.submit(Work((bundle({"CPU": 1}),), 600, kind=JobKind.ACTOR), on=with_actor)
        tasks = [submit(world, 40 + number % 7) for number in range(60)]
        starved = submit(world, 5, "slice")
        await asyncio.sleep(LONG_WAIT_S)
        await until(lambda: starved.end_s)
        assert ray.nodes[with_actor].takes_work
        assert not all(each.start_s is not None for each in tasks)
        for each in tasks:
            assert each.interruptions == 0
            ray.end(each)

    types = kind("cheap", 3), kind("slice", 1)
    assert play(scene, types=types, max_workers=3).counts[CLOSED] == 2


def serve(world, on):
    work = Work((bundle({"CPU": 1}),), 900, JobKind.REPLICA)
    return world.simulation.ray.submit(work, on=on)


@pytest.mark.parametrize("tasks", [0, 1])
def test_services_replace_a_preempted_serve_node_once(tasks):
    async def scene(world):
        model = world.cloud.model
        [old] = model.add("cheap")
        jobs = [serve(world, old) for _ in range(UNITS - tasks)]
        jobs += [submit(world, 900, on=old) for _ in range(tasks)]
        await asyncio.sleep(10)
        model.preempt(old, 120)
        await until(lambda: old not in world.simulation.ray.nodes)
        await asyncio.sleep(10)
        assert [job.waited_s(world.now_s) for job in jobs] == [0] * UNITS
        assert [each.node_type for each in model.history].count("cheap") == 2
        world.simulation.ray.end(*jobs)

    play(scene, "aws", types=[kind("cheap", 4)])


@pytest.mark.slow
def test_services_empty_a_part_used_serve_node_but_not_one_with_an_actor():
    async def scene(world):
        ray = world.simulation.ray
        with_actor, with_replica = world.cloud.model.add("cheap", 2)
        actor = ray.submit(Work((bundle({"CPU": 1}),), 900, JobKind.ACTOR), on=with_actor)
        replica = serve(world, with_replica)
        await until(lambda: with_replica not in ray.nodes)
        assert (replica.instances, replica.interruptions) == ({0: with_actor}, 0)
        ray.end(actor, replica)

    assert play(scene, types=[kind("cheap", 4)]).counts[CLOSED] == 1


@pytest.mark.slow
@pytest.mark.parametrize("budget", ["max_concurrent_drains", "max_removals_per_minute"])
def test_services_empty_serve_nodes_within_the_budget_and_ignoring_it_is_caught(
    monkeypatch, budget
):
    async def scene(world):
        ray = world.simulation.ray
        replicas = [serve(world, each) for each in world.cloud.model.add("cheap", 4)]
        await until(lambda: len(ray.drains) == 2)
        ray.end(*replicas)

    settings = {"types": [kind("cheap", 4)], "optimize_for": "cost", budget: 1}
    assert play(scene, **settings).counts[CLOSED] == 2
    monkeypatch.setattr(Fleet, "drains_allowed", lambda *_: math.inf)
    with pytest.raises(AssertionError, match="2 drains, against a budget of 1"):
        play(scene, **settings)
