"""Heliostat closes nodes to save money, while real Ray Serve, Train and Data are at work."""

import contextlib
import sys
from pathlib import Path

import grpc
import pytest
from ray.core.generated.autoscaler_pb2 import DRAINING

from tests.e2e.libraries import cluster_for
from tests.support.ray_version import needs_serve_to_move_replicas
from tests.support.waiting import wait_until

pytestmark = pytest.mark.ray

SLOW_S = 180
# Ray Data stops at once on a closed node, and Train is told within a few seconds.
STEPS = 32


@contextlib.contextmanager
def hurried_cluster(program, folder):
    with cluster_for(program, folder) as cluster:
        cluster.prefix = [sys.executable, "-P", Path(__file__).with_name("hurried_main.py")]
        yield cluster


def draining(cluster):
    return {key for key, node in cluster.live_workers().items() if node.status == DRAINING}


@needs_serve_to_move_replicas
def test_part_used_serve_node_is_emptied_and_no_request_fails(tmp_path):
    with hurried_cluster("serve_program.py", tmp_path) as cluster:
        cluster.configure({"cpu": {"resources": {"CPU": 2}, "max_workers": 4}})
        cluster.run()
        cluster.driver("start_actor", name="filler", num_cpus=1)
        cluster.driver("start_serve")
        cluster.driver("locate_actor", name="filler")
        cluster.driver("deploy", name="app", num_replicas=2)
        both = set(cluster.live_workers())
        cluster.driver("start_requests", name="app")

        def both_answer():
            return all(each.keys() == both for each in cluster.driver("outcomes").values())

        wait_until(both_answer, "both nodes to answer on both routes")
        assert (len(both), draining(cluster)) == (2, set())
        cluster.driver("kill_actor", name="filler")
        [closed] = wait_until(lambda: draining(cluster), "a node to be closed", SLOW_S)
        wait_until(lambda: closed not in cluster.instances(), "its machine to go", SLOW_S)

        outcomes = cluster.driver("stop_requests")
        print(f"answers by route and instance: {outcomes}")
        assert outcomes["handle"].keys() == outcomes["http"].keys() == both
        assert cluster.driver("replica_states", name="app") == {"RUNNING": 2}
        assert (cluster.launches(), set(cluster.live_workers())) == ({"cpu": 2}, both - {closed})


def offer_spot(cluster, count):
    """The libraries get the types with CPUs, and one plain task gets those with a slot."""
    node_types, prices = {}, {}
    for name, resources in (("cpu", {"CPU": 3}), ("slot", {"CPU": 0, "slot": 1})):
        # The last place of a type is never closed, whatever runs on it.
        node_types[name] = {"resources": resources, "max_workers": 2}
        node_types[f"{name}-spot"] = {"resources": dict(resources), "max_workers": count}
        prices |= {name: 10, f"{name}-spot": 1}
    cluster.configure(node_types, prices=prices)


@pytest.mark.parametrize("start", ["start_training", "start_pipeline"])
def test_train_and_data_keep_their_node_when_a_cheaper_type_is_back(tmp_path, start):
    """A node of one plain task is replaced meanwhile, which shows that Heliostat has looked."""
    with hurried_cluster("batch_program.py", tmp_path) as cluster:

        def wait_for_steps(goal):
            def reached():
                return [each for each in cluster.driver("steps") if each[1] >= goal]

            return wait_until(reached, f"step {goal}", SLOW_S)[0]

        offer_spot(cluster, 0)
        cluster.run()
        cluster.driver(start)
        busy, _ = wait_for_steps(1)
        # Any earlier, its node could get one of the libraries' actors that reserve nothing.
        cluster.driver("submit_tasks", count=1, num_cpus=0, resources={"slot": 1})
        cluster.wait_for_tasks(1)
        [of_task] = cluster.live_workers().keys() - {busy}

        offer_spot(cluster, 2)
        wait_until(lambda: of_task in draining(cluster), "the task's node to be closed", SLOW_S)
        wait_for_steps(wait_for_steps(1)[1] + STEPS)
        assert (busy in draining(cluster), cluster.launches()["slot-spot"]) == (False, 1)
        with pytest.raises(grpc.RpcError, match="may hold more than"):
            cluster.close_node(busy)

        assert [instance_id for instance_id, _ in cluster.driver("steps")] == [busy]
        was_preempted = cluster.driver("stop")
        assert (was_preempted, cluster.driver("finish_tasks")) == (False, [of_task])
