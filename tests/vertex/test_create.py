"""The request for a new cluster, and reading the cluster back."""

import subprocess
import sys

import pytest
import yaml
from google.protobuf import json_format

from heliostat.errors import InvalidInputError, NotFoundError
from heliostat_instances.clusters.backend import State
from heliostat_instances.providers.vertex.api.peering import band_top
from tests.support.programs import ROOT
from tests.vertex.orders import (
    CPU,
    L4,
    REF,
    T4,
    bounded,
    create,
    over_the_api,
    plan_create,
    plan_update,
    sized,
    workers,
)
from tests.vertex.standin import ACCESS_URIS, CREATE, NUMBER, PROJECT

TPU = {"machine_type": "ct5lp-hightpu-4t", "accelerator_type": "TPU_V5_LITEPOD"}
SPECS = {
    "defaults": {},
    "example": yaml.safe_load((ROOT / "examples/vertex/cluster.yaml").read_text()),
    "head only": workers(),
    "merged twice": workers(CPU, sized(CPU, 2), head_node_type={"boot_disk_size_gb": 500}),
    "autoscaling": workers({**bounded(T4, 0, 4), "node_count": 1}, bounded(L4, 1, 2)),
    "custom images": workers(
        T4, {**L4, "custom_image": "own"}, custom_images={"head": "h", "worker": "w"}
    ),
    "custom head": workers(CPU, T4, head_node_type={"custom_image": "h"}, ray_version="2.42"),
    "peering": {
        "network": "vpc",
        "reserved_ip_ranges": ["range-a"],
        "service_account": "ray@demo-project.iam.gserviceaccount.com",
    },
    "psc": {
        "psc_interface_config": {"network_attachment": "attachment-a"},
        "nfs_mounts": [{"server": "10.0.0.2", "path": "/share", "mount_point": "data"}],
        "labels": {"team": "ml"},
        "enable_logging": False,
        "enable_metrics_collection": False,
    },
}
WARNINGS = {
    "others have a fixed count": workers(CPU, bounded(T4, 0, 4)),
    "node_count of 3 is not used": workers(sized(bounded(T4, 0, 4), 3)),
    "name them by pool_id": workers(T4, T4),
    "size of 2 cannot grow beyond 2": {"network": "vpc"},
    "size of 5 can grow to at most 8": workers(sized(T4, 4), network="vpc"),
    "bounds add up to 10": workers(bounded(T4, 2, 9), network="vpc"),
    "no network is given": {"reserved_ip_ranges": ["range-a"]},
    "ray_version is not used": {"head_node_type": {"custom_image": "h"}, "ray_version": "2.53"},
}


def images(order):
    runtime = order.request["persistent_resource"]["resource_runtime_spec"]
    return runtime["ray_spec"]["resource_pool_images"]


@pytest.mark.parametrize("name", SPECS)
async def test_a_cluster_read_back_can_be_created_again(vertex, backend, name):
    first = await create(backend, SPECS[name])
    [sent] = vertex.sent(CREATE)
    assert first.request == json_format.MessageToDict(sent, preserving_proto_field_name=True)
    spec = (await backend.get(REF)).spec
    assert over_the_api(spec) == spec
    assert (await plan_create(backend, spec)).request == first.request


@pytest.mark.parametrize("name", SPECS)
async def test_the_create_file_and_the_read_back_are_updates_that_change_nothing(backend, name):
    await create(backend, SPECS[name])
    for changes in (SPECS[name], (await backend.get(REF)).spec):
        assert (await plan_update(backend, changes)).changes_nothing


async def test_workers_with_the_heads_shape_join_its_pool(vertex, backend):
    order = await create(backend, workers(sized(CPU, 2), sized(T4, 3), CPU))
    assert (vertex.counts("demo"), order.warnings) == ({"head-node": 4, "worker-pool2": 3}, ())


async def test_by_default_there_is_one_plain_worker_whatever_the_head(vertex, backend):
    await create(backend, {"head_node_type": T4})
    assert vertex.counts("demo") == {"head-node": 1, "worker-pool1": 1}


async def test_stock_images_follow_the_region_the_versions_and_the_accelerator(backend):
    spec = workers(T4, {**TPU, "accelerator_count": 4}, ray_version="2.42")
    order = await plan_create(backend, spec, REF._replace(location="europe-west4"))
    image = "europe-docker.pkg.dev/vertex-ai/training/ray-{}.2-42.py310:latest".format
    assert list(images(order).values()) == [image("cpu"), image("gpu"), image("cpu")]


async def test_a_node_types_own_image_comes_before_the_clusters(backend):
    order = await plan_create(backend, SPECS["custom images"])
    assert images(order) == {"head-node": "h", "worker-pool1": "w", "worker-pool2": "own"}


@pytest.mark.parametrize("words", WARNINGS)
async def test_what_may_surprise_is_warned_of(backend, words):
    [warning] = (await plan_create(backend, WARNINGS[words])).warnings
    assert words in warning


def test_the_peering_bands_are_those_of_googles_formula():
    tops = [1, 2, 4, 8, 16, 32, 48, 64, 112, 128, 240, 256, 496, 512, 1008, 1024]
    for nodes in range(1, 1025):
        assert band_top(nodes) == min(top for top in tops if top >= nodes)


@pytest.mark.parametrize(
    ("network", "number"),
    [("vpc", NUMBER), ("projects/host/global/networks/vpc", "7")],
)
async def test_the_network_gets_its_projects_number(vertex, backend, network, number):
    vertex.projects["host"] = "7"
    await create(backend, {"network": network})
    assert vertex.resource("demo")["network"] == f"projects/{number}/global/networks/vpc"


async def test_offline_the_network_keeps_its_projects_id(vertex, backend):
    order = await plan_create(backend, {"network": "vpc"}, offline=True)
    assert order.request["persistent_resource"]["network"].startswith(f"projects/{PROJECT}/")
    assert "the real call looks it up" in order.warnings[0]
    assert not vertex.requests


def test_an_offline_plan_loads_none_of_googles_client():
    script = f"""
import asyncio, sys
from heliostat_instances.clusters.backend import Ref
from heliostat_instances.providers.vertex.clusters.backend import VertexBackend
asyncio.run(VertexBackend().plan_create({REF!r}, {{"network": "vpc"}}, offline=True))
print([name for name in sys.modules if name.startswith(("google.cloud.", "google.auth"))])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


@pytest.mark.parametrize(
    ("field", "value"),
    [("project", ""), ("project", "a/b"), ("location", ""), ("name", "a/b"), ("name", "")],
)
async def test_a_bad_ref_calls_nobody(vertex, backend, field, value):
    ref = REF._replace(**{field: value})
    with pytest.raises(InvalidInputError, match=field):
        await backend.get(ref)
    with pytest.raises(InvalidInputError, match=field):
        await backend.plan_create(ref, {"network": "vpc"}, offline=False)
    assert not vertex.requests


async def test_the_backend_checks_a_request_itself(vertex, backend):
    with pytest.raises(InvalidInputError, match=r"^the request: worker_node_types\[0\]"):
        await backend.plan_create(REF, workers(sized(T4, 0), network="vpc"), offline=False)
    assert not vertex.requests


async def test_a_running_cluster_tells_where_to_connect(backend):
    await create(backend, {})
    cluster = await backend.get(REF)
    assert (cluster.ref, cluster.state, cluster.create_time_s > 0) == (REF, State.RUNNING, True)
    assert cluster.endpoints == {
        "dashboard": ACCESS_URIS["RAY_DASHBOARD_URI"],
        "client": ACCESS_URIS["RAY_CLIENT_ENDPOINT"],
        "head_ip": ACCESS_URIS["RAY_HEAD_NODE_INTERNAL_IP"],
    }


@pytest.mark.parametrize("form", ["{}.example.com", "example.com/{}", "example.com#.{}"])
async def test_a_dashboard_on_another_host_is_left_out(vertex, backend, form):
    await create(backend, {})
    uris = {"RAY_DASHBOARD_URI": form.format(ACCESS_URIS["RAY_DASHBOARD_URI"])}
    vertex.store({**vertex.resource("demo"), "resource_runtime": {"access_uris": uris}})
    cluster = await backend.get(REF)
    assert (cluster.endpoints, len(cluster.warnings)) == ({}, 1)


async def test_a_cluster_made_by_other_means_is_read_and_resized(vertex, backend):
    pools = [
        {"id": "new", "machine_spec": {**T4, "accelerator_type": 99}, "replica_count": 2},
        {"id": "main", "machine_spec": CPU, "replica_count": 1},
    ]
    ray = {"image_uri": "mine", "head_node_resource_pool_id": "main"}
    vertex.store(
        {"name": "demo", "resource_pools": pools, "resource_runtime_spec": {"ray_spec": ray}}
    )
    spec = (await backend.get(REF)).spec
    assert spec["head_node_type"] == sized({**CPU, "custom_image": "mine", "pool_id": "main"}, 1)
    spec["worker_node_types"][0]["node_count"] = 5
    await backend.start(await plan_update(backend, spec))
    assert vertex.counts("demo") == {"new": 5, "main": 1}


async def test_lists_are_paged_and_hold_only_ray_clusters(vertex, backend):
    for name in ("a", "c"):
        await create(backend, {}, REF._replace(name=name))
    vertex.store({"name": "b", "resource_pools": [{"id": "training"}]})
    pages, token = [], ""
    for _ in range(3):
        page, token = await backend.list(REF._replace(name=""), 1, token)
        pages.append([each.ref for each in page])
    assert (pages, token) == ([[REF._replace(name="a")], [], [REF._replace(name="c")]], "")
    with pytest.raises(NotFoundError, match="not a Ray cluster"):
        await backend.get(REF._replace(name="b"))
