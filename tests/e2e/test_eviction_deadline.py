"""An eviction tells Ray when its machine will be deleted, and the machine is deleted then."""

import time

import pytest
from ray.core.generated import gcs_service_pb2
from ray.core.generated.gcs_service_pb2_grpc import NodeResourceInfoGcsServiceStub

from heliostat.api.instances.v1.instances_pb2 import INSTANCE_STATE_DELETING
from heliostat.api.telemetry.v1.telemetry_pb2 import EVENT_KIND_INSTANCE
from tests.e2e.cluster import _call
from tests.support.waiting import wait_until

pytestmark = pytest.mark.ray

OVER_MAXIMUM_S = 1
GRACE_S = 10
# Heliostat checks its timers once a second, and the machine may be busy.
LATE_BY_AT_MOST_S = 4


def allow_workers(cluster, count):
    node_types = {"small": {"resources": {"CPU": 1}, "max_workers": count}}
    cluster.configure(node_types, over_maximum_deadline_s=OVER_MAXIMUM_S, node_grace_s=GRACE_S)


def draining_nodes(head):
    request = gcs_service_pb2.GetDrainingNodesRequest()
    stub = NodeResourceInfoGcsServiceStub
    return _call(head.address, head.token, stub, "GetDrainingNodes", request).draining_nodes


def test_evicted_machine_is_deleted_at_the_deadline_that_ray_shows(cluster):
    allow_workers(cluster, 1)
    cluster.run()
    cluster.driver("start_actor", name="model", num_cpus=1)
    instance_id = cluster.driver("locate_actor", name="model")
    node_id = cluster.live_workers()[instance_id].node_id

    lowered_s = time.time()
    allow_workers(cluster, 0)
    (draining,) = wait_until(lambda: draining_nodes(cluster.head), "Ray to list the drain")
    deadline_s = draining.draining_deadline_timestamp_ms / 1000
    assert draining.node_id == node_id
    assert lowered_s + OVER_MAXIMUM_S + GRACE_S <= deadline_s <= time.time() + GRACE_S
    assert cluster.driver("count_call", name="model") == 1

    wait_until(lambda: not cluster.live_workers(), "the node to end")
    assert time.time() >= deadline_s
    (deletion,) = wait_until(
        lambda: [
            event
            for event in cluster.events(EVENT_KIND_INSTANCE)
            if (event.instance_id, event.to_state) == (instance_id, INSTANCE_STATE_DELETING)
        ],
        "the deletion to be in the history",
    )
    assert deletion.reason.code == "EVICTED"
    assert 0 <= deletion.time.ToNanoseconds() / 1e9 - deadline_s < LATE_BY_AT_MOST_S
    cluster.wait_for_no_workers()
