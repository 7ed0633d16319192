"""Which nodes of real Ray Serve may be emptied, and what their replicas would ask for."""

import grpc
import pytest

from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb
from heliostat.model.resources import OBJECT_STORE
from heliostat.wire.ray_state import read_demand
from heliostat_state.gcs.serve.movable import STORED_RESULT_BYTES
from tests.e2e.libraries import cluster_for
from tests.support.ray_version import needs_serve_to_move_replicas
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.ray, needs_serve_to_move_replicas]

ONE_NODE = {"only": {"resources": {"CPU": 4}, "labels": {"zone": "a"}, "max_workers": 1}}


@pytest.fixture
def cluster(tmp_path):
    with cluster_for("serve_program.py", tmp_path) as opened:
        opened.configure(ONE_NODE)
        opened.run()
        yield opened


def movable(cluster):
    return list(cluster.actor_list().serve_replicas.values())


def stored_answers(cluster):
    """How many replicas the node shows as loaded. Until then it is left out for that alone."""
    [node] = cluster.live_workers().values()
    stored_bytes = node.total_resources[OBJECT_STORE] - node.available_resources[OBJECT_STORE]
    return stored_bytes // STORED_RESULT_BYTES


def assert_is_not_closed(cluster):
    [instance_id] = cluster.live_workers()
    assert not movable(cluster)
    with pytest.raises(grpc.RpcError, match="may hold more than"):
        cluster.close_node(instance_id)


def test_replicas_are_listed_once_loaded_and_as_their_successors_ask(cluster):
    wishes = {
        "num_cpus": 0.5,
        "memory": 2**20,
        "label_selector": {"zone": "in(b,a)", "rack": "!z"},
        "fallback_strategy": [{"label_selector": {"zone": "c"}}],
    }
    cluster.driver("start_serve")
    cluster.driver("hold_loading", name="app")
    options = {"num_replicas": 2, "max_replicas_per_node": 3, "ray_actor_options": wishes}
    cluster.driver("deploy", name="app", wait=False, **options)
    wait_until(lambda: cluster.driver("loading", name="app") == 2, "both replicas to be loading")
    assert_is_not_closed(cluster)

    cluster.driver("hold_loading", name="app", held=False)
    [replicas] = wait_until(lambda: movable(cluster), "the node to be listed")
    # With no place for another node, the successors stay pending.
    cluster.configure({"only": ONE_NODE["only"] | {"max_workers": 0}})
    wait_until(
        lambda: not any(x.max_workers for x in cluster.status().node_types), "the config to be read"
    )
    cluster.close_node(*cluster.live_workers())

    def pending():
        state = ray_pb.ClusterResourceState.FromString(cluster.ray_state().SerializeToString())
        return tuple(read_demand(state, None).pending().elements())

    wait_until(lambda: len(pending()) == 2, "the successors to be pending")
    assert pending() == replicas


def test_node_is_left_alone_while_it_holds_what_serve_cannot_move(cluster):
    cluster.driver("start_serve", proxies="HeadOnly")
    cluster.driver("deploy", name="plain")
    wait_until(lambda: movable(cluster), "the node to be listed")

    cluster.driver("start_actor", name="own", num_cpus=0, label_selector={"zone": "a"})
    cluster.driver("locate_actor", name="own")
    assert_is_not_closed(cluster)
    cluster.driver("kill_actor", name="own")

    for options in (
        {"placement_group_bundles": [{"CPU": 1}]},
        {"ray_actor_options": {"resources": {"node:127.0.0.1": 0.01}}},
    ):
        wait_until(lambda: movable(cluster), "the node to be listed again")
        cluster.driver("deploy", name="tied", **options)
        wait_until(lambda: stored_answers(cluster) == 2, "the node to show both replicas")
        assert_is_not_closed(cluster)
        cluster.driver("delete", name="tied")


def test_no_node_is_listed_while_serve_compacts_by_itself(cluster):
    cluster.driver("start_serve", proxies="HeadOnly", RAY_SERVE_USE_PACK_SCHEDULING_STRATEGY="1")
    cluster.driver("deploy", name="app")
    wait_until(lambda: stored_answers(cluster) == 1, "the node to show the replica")
    assert_is_not_closed(cluster)
    # Serve had no node to choose for the first replica. For the second it has one.
    cluster.driver("deploy", name="other")
    cluster.driver("delete", name="app")
    wait_until(lambda: stored_answers(cluster) == 1, "the node to show only the second")
    assert_is_not_closed(cluster)
