"""A node of real Ray Serve gets a pre-emption notice."""

import pytest

from tests.e2e.libraries import cluster_for
from tests.support.ray_version import needs_serve_to_move_replicas
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.ray, needs_serve_to_move_replicas]

NOTICE_S = 600
IN_A_GROUP = {"placement_group_bundles": [{"CPU": 1}, {"CPU": 1}]}


@pytest.fixture
def cluster(tmp_path):
    with cluster_for("serve_program.py", tmp_path) as opened:
        yield opened


@pytest.mark.parametrize(
    ("options", "tasks"),
    [({"num_replicas": 2}, 0), ({"num_replicas": 1}, 1), ({"num_replicas": 1, **IN_A_GROUP}, 0)],
    ids=["two replicas", "a replica and a task", "a replica in a placement group"],
)
def test_full_node_is_replaced_once(cluster, options, tasks):
    cluster.configure({"spot": {"resources": {"CPU": 2}, "max_workers": 4}})
    cluster.run()
    cluster.driver("start_serve", proxies="HeadOnly")
    cluster.driver("deploy", name="app", **options)
    cluster.driver("submit_tasks", count=tasks, num_cpus=1)
    cluster.wait_for_tasks(tasks)
    [old] = cluster.live_workers()
    cluster.driver("start_requests", name="app")

    cluster.give_notice(old, NOTICE_S)
    wait_until(lambda: len(cluster.driver("outcomes")["http"]) > 1, "a successor to answer", 120)
    moved = {"RUNNING": options["num_replicas"]}
    wait_until(lambda: cluster.driver("replica_states", name="app") == moved, "the move to end")
    cluster.driver("finish_tasks")
    wait_until(lambda: old not in cluster.instances(), "the old node to go", 120)

    assert cluster.launches() == {"spot": 2}
    for answered in cluster.driver("stop_requests").values():
        assert answered.keys() == {old, *cluster.live_workers()}
