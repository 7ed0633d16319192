"""Reading a spec from a file."""

import pytest
from google.cloud.aiplatform_v1beta1 import AcceleratorType

from heliostat.api.clusters.v1 import vertex_pb2
from heliostat.config.parsing.document import Document
from heliostat.errors import InvalidInputError
from heliostat_instances.providers.vertex.spec.offers import ACCELERATORS
from heliostat_instances.providers.vertex.spec.reader import read_changes, read_spec
from heliostat_instances.providers.vertex.spec.schema import VertexNodeType, VertexSpec

OTHER = "machine_type: n1-standard-8"
REFUSALS = {
    "cluster_name: my_cluster": "cluster_name: must be up to 63",
    "netwrok: vpc": "did you mean 'network'",
    "ray_version: 2.47.1": "only the major and minor version: 2.47,",
    "ray_version: 2.50": "has images for Ray 2.9, 2.33, 2.42, 2.47",
    "python_version: 3.10": "Ray 2.47 comes with Python 3.11, not '3.10'",
    "head_node_type: {node_count: 2}": "must be 1",
    "head_node_type: {autoscaling_spec: {}}": "head cannot autoscale",
    "head_node_type: {machine_type: ''}": "must be a machine type",
    "head_node_type: {accelerator_type: NVIDIA_L4}": "accelerator_count: must be at least 1",
    "head_node_type: {accelerator_count: 1}": "accelerator_type: is required",
    "head_node_type: {accelerator_count: -1}": "must not be negative",
    "head_node_type: {accelerator_type: t4, accelerator_count: 1}": "mean 'NVIDIA_TESLA_T4'",
    "head_node_type: {boot_disk_type: ssd}": "must be one of pd-ssd",
    "head_node_type: {boot_disk_size_gb: 99}": "from 100 to 64000",
    "worker_node_types: [{node_count: 0}]": "must be at least 1",
    "worker_node_types: [{node_count: true}]": "must be a number",
    "worker_node_types: [{node_count: 3000000000}]": "must be a number below",
    "worker_node_types: [{autoscaling_spec: {}}]": "share its pool",
    "worker_node_types: [{boot_disk_size_gb: 200}]": r"must be the head's \(100\)",
    "worker_node_types: [{custom_image: mine}]": "custom_image: .* would be lost",
    f"worker_node_types: [{{{OTHER}, autoscaling_spec: {{min_replica_count: 2}}}}]": "be below",
    f"worker_node_types: [{{{OTHER}, autoscaling_spec: {{min_replica_count: -1}}}}]": "negative",
    "custom_images: {head: a, worker: b}": "custom_images: .* would be lost",
    "custom_images: {head: a}": "needs both",
    "{head_only: true, worker_node_types: [{}]}": "lists workers",
    "{head_only: false, worker_node_types: []}": "is empty",
    "network: global/networks/vpc": "must be a network's name",
    "{network: vpc, psc_interface_config: {network_attachment: a}}": "cannot be used with network",
    "psc_interface_config: {}": "network_attachment: this key is required",
    "reserved_ip_ranges: [10.0.0.0/16]": "name of a reserved range",
    "service_account: ray": "email address",
    "nfs_mounts: [{server: s, path: share, mount_point: m}]": "must begin with /",
    "nfs_mounts: [&m {server: s, path: /, mount_point: m}, *m]": "used twice",
    "labels: {Team: ml}": "label's key",
    "labels: {team: M L}": "label's value",
    "labels: {year: 2026}": "put it in quotes",
}


def parsed(text):
    return Document.parse(text, "spec.yaml")


@pytest.mark.parametrize("text", REFUSALS)
def test_bad_input_is_refused_with_its_line(text):
    with pytest.raises(InvalidInputError, match=rf"^spec\.yaml, line 2: .*{REFUSALS[text]}"):
        read_spec(parsed(f"# A spec.\n{text}"))


def test_only_what_is_set_reaches_the_api():
    spec = read_spec(
        parsed("""
        cluster_name: demo
        ray_version: 2.42
        python_version: 3.10
        network:
        labels: {équipe: 研究, gone: null}
        worker_node_types: [{node_count: "3", custom_image: null}]
        """)
    )
    assert spec.name == "demo"
    assert spec.as_api() == {
        "ray_version": "2.42",
        "python_version": "3.10",
        "labels": {"équipe": "研究"},
        "worker_node_types": [{"node_count": 3}],
    }


def test_no_workers_reaches_the_api_as_head_only():
    assert read_spec(parsed("worker_node_types: []")).as_api() == {"head_only": True}


def test_changes_can_name_the_cluster_in_full():
    name = "projects/1/locations/us-east1/persistentResources/demo"
    changes = read_changes(parsed(f"cluster_resource_name: {name}"))
    assert (changes.name, changes.as_api()) == (name, {})
    with pytest.raises(InvalidInputError, match="cluster_resource_name names 'demo'"):
        read_changes(parsed(f"cluster_resource_name: {name}\ncluster_name: other"))
    with pytest.raises(InvalidInputError, match="must be projects/"):
        read_changes(parsed("cluster_resource_name: demo"))


def test_the_keys_are_those_of_the_api():
    fields = vertex_pb2.VertexCluster.DESCRIPTOR.fields_by_name
    assert set(VertexSpec.model_fields) == {"cluster_name", *fields}
    assert set(VertexNodeType.model_fields) == set(
        vertex_pb2.VertexNodeType.DESCRIPTOR.fields_by_name
    )


def test_the_accelerators_are_those_of_googles_client():
    assert set(ACCELERATORS) == {each.name for each in AcceleratorType if each.value}
