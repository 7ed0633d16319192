"""Calls recorded from Google's `vertex_ray` module: equal where it is right, and not where not.

That module matches pools by position in a resize, so a count can reach the wrong pool. It cannot
grow the head's pool from 0 workers, and drops new autoscaling bounds and a second image in the
head's pool. It also gives TPU pools the GPU image, reports a failed deletion as a success, and
leaves NFS mounts out of what it reads.
"""

import json

import pytest
from google.protobuf import json_format

from heliostat.errors import InvalidInputError
from heliostat_instances.clusters.backend import ClusterChange, OperationKind, Ref
from heliostat_instances.providers.vertex.spec.schema import VertexSpec
from tests.support.programs import ROOT, missing
from tests.vertex.orders import create, update
from tests.vertex.standin import CREATE, LOCATION, NUMBER, PARENT, UPDATE, WRITES

FIXTURES = ROOT.parent / "shared/fixtures/vertex"
REF = Ref("vertex", NUMBER, LOCATION, "demo")

SAME_CREATE = ("01", "02", "03", "04", "05", "06", "07", "08", "09", "10", "11")
SAME_UPDATE = ("23", "24", "25", "30")
SAME_READS = "36"
SAME_REFUSAL = {
    "12": r"head_node_type\.node_count: must be 1",
    "13": r"accelerator_type: is required",
    "14": r"Python 3\.10 comes with Ray 2\.9, 2\.33, 2\.42",
}
OUR_REFUSAL = {
    "15": r"\[0\]\.autoscaling_spec: .* share its pool",
    "16": r"\[1\]\.autoscaling_spec: .* share its pool",
    "17": r"\[0\]\.autoscaling_spec: .* share its pool",
    "18": r"\[0\]\.autoscaling_spec: .* share its pool",
    "19": r"custom_image: .* image would be lost",
    "20": r"node_count: must be at least 1, not 0",
    "21": r"node_count: must be at least 1, not -1",
    "22": r"cluster_name: must be up to 63",
    "26": r"cannot shrink worker-pool1 below 1",
    "27": r"cannot shrink worker-pool2 below 1",
    "28": r"cannot shrink worker-pool1 below 1",
    "32": r"no pool with machine_type n1-standard-8.* head-node \(n1-standard-16\)",
    "34": r"min_replica_count: cannot be changed, and the cluster has 1",
    "35": r"give its pool_id: worker-pool1 .* worker-pool2",
}
OUR_COUNTS = {
    "29": {"head-node": 1, "worker-pool1": 2, "worker-pool2": 3},
    "31": {"head-node": 3, "worker-pool1": 1, "worker-pool2": 5},
    "33": {"head-node": 3},
}


@pytest.fixture(scope="module")
def cases():
    if not (paths := sorted(FIXTURES.glob("*.json"))):
        missing(f"the recorded calls of Google's module are not in {FIXTURES}")
    return {path.name.partition("-")[0]: json.loads(path.read_text()) for path in paths}


async def carry_out(case, vertex, backend):
    if "existing" in case:
        vertex.store(case["existing"])
        return await update(backend, case["input"], REF)
    return await create(backend, case["input"], REF._replace(location=case["location"]))


def assert_sent(message, recorded):
    assert message == json_format.ParseDict(recorded, type(message)())


def as_google_reads_it(cluster):
    spec = VertexSpec.model_validate(cluster.spec)

    def node_type(nodes):
        return nodes.model_dump(exclude={"pool_id"}) | {
            "accelerator_type": nodes.accelerator_type or None,
            "custom_image": nodes.custom_image or None,
            # Google's module shows the unset replica count of an autoscaling pool.
            "node_count": 0 if nodes.autoscaling_spec else nodes.node_count,
        }

    return {
        **spec.model_dump(include={"network", "reserved_ip_ranges", "psc_interface_config"}),
        **{key: cluster.spec.get(key) for key in ("service_account", "ray_version")},
        "python_version": cluster.spec.get("python_version"),
        "labels": spec.labels,
        "state": cluster.state.name,
        "head_node_type": node_type(spec.head_node_type),
        "worker_node_types": [node_type(each) for each in spec.workers],
        "ray_metric_enabled": spec.enable_metrics_collection,
        "ray_logs_enabled": spec.enable_logging,
    }


def test_every_recorded_case_has_a_test(cases):
    matches = [*SAME_CREATE, *SAME_UPDATE, SAME_READS, *SAME_REFUSAL]
    covered = dict.fromkeys(matches, "match") | dict.fromkeys(OUR_REFUSAL | OUR_COUNTS, "stock-bug")
    assert {number: case["verdict"] for number, case in cases.items()} == covered


@pytest.mark.parametrize("number", SAME_CREATE + SAME_UPDATE)
async def test_the_request_is_the_same(cases, vertex, backend, number):
    order = await carry_out(cases[number], vertex, backend)
    [sent] = vertex.sent(CREATE, UPDATE)
    assert_sent(sent, cases[number]["request"])
    assert order.request == cases[number]["request"]


@pytest.mark.parametrize("number", SAME_CREATE)
async def test_the_read_back_is_the_same(cases, vertex, backend, number):
    order = await carry_out(cases[number], vertex, backend)
    expected = dict(cases[number]["read_back"])
    assert vertex.resource(expected.pop("cluster_resource_name"))
    del expected["dashboard_address"]  # The server of the recording published none.
    assert as_google_reads_it(await backend.get(order.ref)) == expected


async def test_list_get_and_delete_send_the_same(cases, vertex, backend):
    case = cases[SAME_READS]
    ray = cases["23"]["existing"]
    for name in "abc":
        vertex.store({**ray, "name": name})
    vertex.store({"name": "a-not-ray", "resource_pools": ray["resource_pools"]})
    vertex.page_size = 2
    first, token = await backend.list(REF._replace(name=""), 0, "")
    second, token = await backend.list(REF._replace(name=""), 0, token)
    await backend.get(first[0].ref)
    await backend.start(ClusterChange(OperationKind.DELETE, first[0].ref))
    listed = [f"{PARENT}/persistentResources/{each.ref.name}" for each in first + second]
    assert (listed, token) == (case["listed"], "")
    for (rpc, sent), recorded in zip(vertex.requests, case["requests"], strict=True):
        assert rpc == recorded["rpc"]
        assert_sent(sent, recorded["request"])


@pytest.mark.parametrize("number", SAME_REFUSAL | OUR_REFUSAL)
async def test_it_is_refused_for_the_right_cause(cases, vertex, backend, number):
    with pytest.raises(InvalidInputError, match=(SAME_REFUSAL | OUR_REFUSAL)[number]):
        await carry_out(cases[number], vertex, backend)
    assert not vertex.sent(*WRITES)


@pytest.mark.parametrize("number", OUR_COUNTS)
async def test_each_count_reaches_its_own_pool(cases, vertex, backend, number):
    await carry_out(cases[number], vertex, backend)
    assert vertex.counts("demo") == OUR_COUNTS[number]
