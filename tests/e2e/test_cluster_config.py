"""Why Heliostat does not tell Ray how large the cluster can grow, shown on real Ray.

Each job runs as it does under Heliostat, and then with a config that the test reports. If a new Ray
stops the harm, the decision in docs/compatibility.md is worth another look.

The GCS keeps such a config after its writer has died. Ray 2.61 shows the harm of an outdated
maximum, and with `RAY_DATA_CLUSTER_AUTOSCALER=V2` (the default of 2.55 and 2.58) that of the right
ones. A config with no maximums is no way out: on Ray 2.58, Ray Data then sizes a hash shuffle for
an endless cluster, and waits for actors that do not fit. That case has no test here.
"""

import pytest
from ray.core.generated import autoscaler_pb2 as ray_pb

from tests.e2e.libraries import cluster_for
from tests.support.waiting import wait_until

pytestmark = pytest.mark.ray


@pytest.fixture
def cluster(tmp_path):
    with cluster_for("cluster_config_program.py", tmp_path) as opened:
        yield opened


def cpu_nodes(most):
    return {"cpu": {"resources": {"CPU": 1}, "max_workers": most, "idle_timeout_s": 600}}


def report_config(cluster, node_types):
    groups = [
        {"name": name, "resources": each["resources"], "max_count": each["max_workers"]}
        for name, each in node_types.items()
    ]
    request = ray_pb.ReportClusterConfigRequest(cluster_config={"node_group_configs": groups})
    cluster.ask_gcs("ReportClusterConfig", request)


def requested_shapes(cluster):
    floors = cluster.ray_state().cluster_resource_constraints
    return [each.request.resources_bundle for x in floors for each in x.resource_requests]


def test_train_waits_for_a_higher_limit_but_fails_on_a_config_that_nobody_updates(cluster):
    cluster.configure(cpu_nodes(1))
    server, driver = cluster.run(), cluster.driver
    driver("start_training", name="without", workers=2)
    wait_until(lambda: cluster.ray_state().pending_gang_resource_requests, "Train to wait")
    cluster.configure(cpu_nodes(2))
    wait_until((cluster.folder / "without").exists, "Train to start")
    assert not driver("has_config")

    # This is what a Heliostat that was killed before the limit was raised would have left.
    server.kill()
    report_config(cluster, cpu_nodes(1))
    driver("start_training", name="with", workers=2)
    assert "Insufficient cluster resources" in driver("training_error", name="with")
    assert driver("training_error", name="without") is None
    assert len(cluster.live_workers()) == 2


def test_data_gets_a_gpu_node_for_cpu_work_once_it_has_a_correct_config(cluster):
    node_types = cpu_nodes(1) | {"gpu": {"resources": {"CPU": 1, "GPU": 1}, "max_workers": 1}}
    cluster.configure(node_types)
    cluster.run()
    cluster.driver("start_pipeline")
    shapes = wait_until(lambda: requested_shapes(cluster), "Data to ask for more nodes")
    assert not any(each.get("GPU") for each in shapes)
    assert cluster.launches() == {"cpu": 1}

    report_config(cluster, node_types)
    wait_until(lambda: any(x.get("GPU") for x in requested_shapes(cluster)), "Data to want a GPU")
    wait_until(lambda: cluster.launches()["gpu"], "the GPU node to be launched")
