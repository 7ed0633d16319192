"""The model of Ray, with no autoscaler."""

from collections import Counter

import pytest

from heliostat.errors import UnavailableError
from heliostat.model.demand import Locality, Strategy
from heliostat.model.resources import IMPLICIT_PREFIX
from heliostat.model.snapshot import NodeStatus
from heliostat_sim.engine import Simulation
from heliostat_sim.ray.jobs import JobKind, Work
from heliostat_sim.ray.scheduler import HANDOVER_S, PROXY_DRAIN_S
from tests.support.values import bundle, label, node_type, spec_of, tasks

CPU = node_type("cpu", {"CPU": 8}, labels={"zone": "a"})
GPU = node_type("gpu", {"CPU": 8, "GPU": 2}, labels={"zone": "b"})


def cluster(cpu=0, gpu=0):
    simulation = Simulation(spec_of(CPU, GPU), None)
    simulation.provider.add("cpu", cpu)
    simulation.provider.add("gpu", gpu)
    return simulation, simulation.ray


def task(resources, *selectors, duration_s=100, **fields):
    return Work((bundle(resources, *selectors),), duration_s, **fields)


def group(strategy, count, resources, **fields):
    return Work((bundle(resources),) * count, 100, JobKind.GROUP, Strategy[strategy], **fields)


def listed(ray, instance_id):
    return ray.snapshot().nodes.by_instance[instance_id]


def loads(jobs):
    return sorted(Counter(name for job in jobs for name in job.instances.values()).values())


def test_a_node_is_filled_to_half_before_the_next_is_used():
    _, ray = cluster(cpu=3)
    jobs = [ray.submit(task({"CPU": 1})) for _ in range(15)]
    assert loads(jobs[:4]) == [4]
    assert loads(jobs[:9]) == [1, 4, 4]
    assert loads(jobs) == [5, 5, 5]


def test_work_scatters_over_the_best_fifth_of_a_large_cluster():
    _, ray = cluster(cpu=49)
    jobs = [ray.submit(task({"CPU": 0.01})) for _ in range(200)]
    assert len(loads(jobs)) == 10


def test_cpu_work_takes_a_gpu_node_only_when_the_others_are_full():
    _, ray = cluster(cpu=1, gpu=3)
    places = [ray.submit(task({"CPU": 2})).instances[0] for _ in range(5)]
    assert places[:4] == ["cpu-1"] * 4
    assert places[4].startswith("gpu")


def test_a_fraction_of_a_gpu_must_fit_on_one_device():
    _, ray = cluster(gpu=1)
    jobs = [ray.submit(task({"GPU": share})) for share in (0.6, 0.6, 0.6, 1, 0.4, 0.4)]
    assert [job.is_running for job in jobs] == [True, True, False, False, True, True]


def test_selectors_are_tried_in_order_and_then_bind():
    _, ray = cluster(cpu=1, gpu=1)
    either = task({"CPU": 5}, label("zone", "b"), label("zone", "a"))
    assert [ray.submit(either).instances for _ in range(2)] == [{0: "gpu-1"}, {0: "cpu-1"}]
    assert ray.submit(task({"CPU": 1}, label("zone", "a", "b", negated=True))).is_waiting


def test_every_node_has_one_of_an_implicit_resource():
    _, ray = cluster(cpu=1)
    capped = task({"CPU": 1, f"{IMPLICIT_PREFIX}app": 0.5})
    assert [ray.submit(capped).is_running for _ in range(3)] == [True, True, False]


@pytest.mark.parametrize(
    ("strategy", "count", "expected"),
    [
        ("PACK", 5, [1, 4]),
        ("SPREAD", 5, [1, 2, 2]),
        ("STRICT_PACK", 4, [4]),
        ("STRICT_PACK", 5, []),
        ("STRICT_SPREAD", 3, [1, 1, 1]),
        ("STRICT_SPREAD", 4, []),
        ("PACK", 13, []),
    ],
)
def test_a_group_is_placed_by_its_strategy_or_not_at_all(strategy, count, expected):
    _, ray = cluster(cpu=3)
    assert loads([ray.submit(group(strategy, count, {"CPU": 2}))]) == expected
    assert len(ray.snapshot().demand.gangs) == (not expected)


def test_locality_keeps_a_group_within_a_zone_or_apart():
    _, ray = cluster(cpu=1, gpu=2)
    together = ray.submit(
        group("PACK", 2, {"CPU": 6}, locality=Locality("zone", Strategy.STRICT_PACK))
    )
    assert set(together.instances.values()) == {"gpu-1", "gpu-2"}
    apart = Locality("zone", Strategy.STRICT_SPREAD)
    assert ray.submit(group("PACK", 2, {"CPU": 1}, locality=apart)).is_running
    assert ray.submit(group("PACK", 3, {"CPU": 1}, locality=apart)).is_waiting


def test_a_group_that_loses_a_node_keeps_the_rest_and_resumes():
    simulation, ray = cluster(cpu=3)
    job = ray.submit(group("STRICT_SPREAD", 3, {"CPU": 1}))
    simulation.run_for(30)
    ray.kill("cpu-2")
    [gang] = ray.snapshot().demand.gangs
    assert len(gang.bundles) == 1
    assert gang.marker in listed(ray, "cpu-1").labels
    simulation.run_for(200)
    simulation.provider.add("cpu")
    simulation.run_for(200)
    assert job.end_s - job.submit_s == 300


def test_a_lost_task_begins_again_once_ray_notices():
    simulation, ray = cluster(cpu=2)
    job = ray.submit(task({"CPU": 1}), on="cpu-1")
    simulation.run_for(95)
    simulation.provider.crash("cpu-1")
    simulation.run_for(200)
    assert (job.end_s - job.submit_s, job.interruptions, job.lost_s) == (210, 1, 110)


def test_work_shows_as_running_and_waiting_until_the_next_report():
    simulation, ray = cluster()
    job = ray.submit(task({"CPU": 8}))
    assert ray.snapshot().demand.requests == ()
    simulation.run_for(1)
    simulation.provider.add("cpu")
    assert job.is_running
    assert "CPU" not in listed(ray, "cpu-1").available
    assert ray.snapshot().demand.requests == (tasks(1, {"CPU": 8}),)
    simulation.run_for(1)
    assert ray.snapshot().demand.requests == ()


@pytest.mark.parametrize(("submit_s", "is_reported"), [(10.2, False), (10.8, True)])
def test_a_short_wait_is_reported_only_if_the_gcs_asks_during_it(submit_s, is_reported):
    simulation, ray = cluster(cpu=1)
    ray.submit(task({"CPU": 8}, duration_s=submit_s + 0.4))
    simulation.run_for(submit_s)
    ray.submit(task({"CPU": 8}))
    assert simulation.wait_for(lambda: ray.demand().requests, 5) == is_reported


def test_reports_are_clipped_as_rays_are():
    simulation, ray = cluster()
    for index in range(1100):
        ray.submit(task({"CPU": 1 + index % 150}))
        ray.submit(group("PACK", 1, {"CPU": 1}))
    simulation.run_for(1)
    demand = ray.snapshot().demand
    assert (len(demand.requests), len(demand.gangs)) == (100, 1000)


def test_freed_room_goes_to_the_oldest_work_unless_a_lease_is_kept():
    for duration_s, order in (0.1, "aacb"), (1, "abac"):
        simulation, ray = cluster(cpu=1)
        shapes = {"a": {"CPU": 8}, "b": {"CPU": 7}, "c": {"CPU": 8}}
        jobs = [ray.submit(task(shapes[n], duration_s=duration_s, name=n)) for n in "abac"]
        simulation.run_for(10)
        assert "".join(job.work.name for job in sorted(jobs, key=lambda j: j.start_s)) == order


def test_what_reserves_nothing_still_keeps_a_node_from_being_drained():
    simulation, ray = cluster(cpu=2)
    ray.submit(task({}, kind=JobKind.ACTOR), on="cpu-1")
    ray.submit(task({"CPU": 1}, duration_s=10, objects_s=90), on="cpu-2")
    simulation.run_for(50)
    assert ray.drain("cpu-1")
    assert ray.drain("cpu-2")
    assert listed(ray, "cpu-2").activity == ("Resource: object_store_memory currently in use.",)
    simulation.run_for(60)
    assert listed(ray, "cpu-2").idle_since_s == simulation.start_s + 100
    assert ray.drain("cpu-2") is None
    simulation.run_for(0)
    assert listed(ray, "cpu-2").status is NodeStatus.DEAD


def test_a_node_drained_for_preemption_takes_nothing_and_exits_after_its_work():
    simulation, ray = cluster(cpu=1)
    job = ray.submit(task({"CPU": 1}))
    assert ray.drain("cpu-1", preemption=True) is None
    assert ray.submit(task({"CPU": 1})).is_waiting
    simulation.run_for(99)
    assert listed(ray, "cpu-1").status is NodeStatus.DRAINING
    simulation.run_for(1)
    assert listed(ray, "cpu-1").status is NodeStatus.DEAD
    assert (job.interruptions, job.end_s) == (0, simulation.now_s)


def test_jobs_that_are_ended_together_do_not_start_in_each_others_place():
    _, ray = cluster(cpu=1)
    jobs = [ray.submit(task({"CPU": 8})) for _ in range(2)]
    ray.end(*jobs)
    assert jobs[1].start_s is None


def test_an_unreachable_gcs_gives_its_last_snapshot_as_stale():
    _, ray = cluster(cpu=1)
    ray.set_reachable(False)
    ray.submit(task({"CPU": 1}))
    assert ray.snapshot().stale
    assert listed(ray, "cpu-1").status is NodeStatus.IDLE
    with pytest.raises(UnavailableError):
        ray.drain("cpu-1")
    ray.set_reachable(True)
    assert listed(ray, "cpu-1").status is NodeStatus.RUNNING


def test_replica_moves_without_a_gap_and_its_node_stays_for_the_proxy():
    simulation, ray = cluster(cpu=2)
    replica = ray.submit(task({"CPU": 1}, kind=JobKind.REPLICA), on="cpu-1")
    ray.give_notice("cpu-1")
    assert listed(ray, "cpu-2").id not in ray.serve_replicas()
    simulation.run_for(HANDOVER_S + 1)
    assert (replica.instances, replica.interruptions) == ({0: "cpu-2"}, 0)
    assert listed(ray, "cpu-2").id in ray.serve_replicas()
    assert listed(ray, "cpu-1").status is NodeStatus.DRAINING
    simulation.run_for(PROXY_DRAIN_S - HANDOVER_S)
    assert listed(ray, "cpu-1").status is NodeStatus.DEAD


def test_successor_that_is_starting_on_a_draining_node_is_started_again_elsewhere():
    simulation, ray = cluster(cpu=2)
    replica = ray.submit(task({"CPU": 8}, kind=JobKind.REPLICA), on="cpu-1")
    ray.give_notice("cpu-1")
    ray.give_notice("cpu-2")
    simulation.run_for(2 * HANDOVER_S)
    assert (replica.instances, ray.demand().requests) == ({0: "cpu-1"}, (tasks(1, {"CPU": 8}),))
    assert not listed(ray, "cpu-2").has_room_in_use


def test_replicas_go_to_the_nodes_in_turn_even_to_those_with_gpus():
    _, ray = cluster(cpu=2, gpu=1)
    assert loads(ray.submit(task({"CPU": 0.5}, kind=JobKind.REPLICA)) for _ in range(6)) == [2] * 3
