"""`plan`, `snapshot` and `why`."""

import json

import grpc
import pytest

from heliostat.api.state.v1 import state_pb2, state_pb2_grpc
from heliostat.config.snapshot_file import load_state
from heliostat.errors import InvalidInputError
from heliostat.rpc.default_token import find_token
from tests.cli.processes import heliostat, server
from tests.config.manifests import MANIFEST, edited
from tests.support.programs import ROOT
from tests.support.waiting import wait_until

CONFIG, STATE = ROOT / "examples" / "cluster.yaml", ROOT / "examples" / "state.json"


def test_plan_prints_one_json_document():
    result = heliostat("plan", "--config", CONFIG, "--state", STATE, "--output", "json")
    plan = json.loads(result.stdout)
    assert (result.returncode, plan["launch"], plan["terminate"]) == (0, {"small": 1, "gpu": 1}, [])
    assert [(each["code"], each["reason"], each["infeasible"]) for each in plan["unmet"]] == [
        ("TYPE_MAXIMUM", 'node type "gpu" is at its maximum of 1 node', False),
        ("NO_TYPE_FITS", 'no node type has 2 GPU; the most is 1 GPU, on node type "gpu"', True),
    ]
    assert plan["placements"][0]["node"] == "worker-1"
    assert plan["plan_seconds"] > 0


def test_plan_says_when_its_prices_are_estimates(tmp_path):
    (tmp_path / "policy").write_text("strict_priority: true")
    result = heliostat(
        "plan", "--config", CONFIG, "--state", STATE, "--policy", tmp_path / "policy"
    )
    assert "Plan: launch 1 x small, 1 x gpu" in result.stdout
    assert "at estimated prices" in result.stdout


def test_plan_goes_on_with_the_sound_groups_of_a_manifest(tmp_path):
    faulty = edited(("minReplicas: 1", "minReplicas: 9"), ("name: demo", "name: other"))
    (tmp_path / "m.yaml").write_text(f"{MANIFEST}---\n{faulty}")
    requests = [{"request": {"resourcesBundle": {name: 1}}, "count": 1} for name in ("GPU", "slot")]
    (tmp_path / "s.json").write_text(json.dumps({"pendingResourceRequests": requests}))
    files = ["--config", tmp_path / "m.yaml", "--state", tmp_path / "s.json"]
    result = heliostat("plan", *files, "--name", "other", "-o", "json")
    plan = json.loads(result.stdout)
    assert (result.returncode, plan["launch"], len(plan["unmet"])) == (0, {"gpu": 1}, 1)
    assert "minReplicas: group 'small' is set aside" in result.stderr


def test_bad_state_file_exits_2_and_names_the_place(tmp_path):
    (tmp_path / "s.json").write_text(STATE.read_text().replace('{"GPU": 2}', '{"GPU": -2}'))
    result = heliostat("plan", "--config", CONFIG, "--state", tmp_path / "s.json", "-o", "json")
    assert (result.returncode, result.stdout) == (2, "")
    assert (
        "s.json: pending_resource_requests[2].request.resources_bundle: 'GPU' is -2"
        in result.stderr
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"count": 4}', '"count": 4', "line 19, column 5: not JSON"),
        ('"count": 4', '"count": "many"', "pendingResourceRequests[0].count"),
        ('"count": 4', '"count": -4', "pending_resource_requests[0].count is -4"),
        ('"count": 4', '"count": 4, "count": 5', "'count' is given twice"),
        ('{"GPU": 2}', '{"GPU": "NaN"}', "'GPU' is nan"),
        ('"nodeStates"', '"nodeStats"', "nodeStats: unknown field (did you mean 'nodeStates'?)"),
        ('"RUNNING"', '"BUSY"', "nodeStates[0].status"),
        ('"worker-1"', '"head"', "node_states[1] has the same ids as node_states[0]"),
        ('"instanceId": "head",', "", "node_states[0] has neither"),
        (STATE.read_text(), "", "the file is empty"),
        (STATE.read_text(), "[]", "one JSON object"),
        (STATE.read_text(), "[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_each_fault_in_a_state_file_is_named(tmp_path, old, new, message):
    (tmp_path / "s.json").write_text(STATE.read_text().replace(old, new))
    with pytest.raises(InvalidInputError, match=r"s\.json") as caught:
        load_state(tmp_path / "s.json", 0)
    assert message in str(caught.value)


def test_state_file_is_read_however_it_was_saved(tmp_path):
    text = STATE.read_text()
    for saved in (
        text.replace("\n", "\r\n").encode("utf-16"),
        text.replace("nodeStates", "node_states").replace('"count": 4', '"count": "4"').encode(),
        f'{{"clusterResourceState": {text}}}'.encode("utf-8-sig"),
    ):
        (tmp_path / "s.json").write_bytes(saved)
        assert load_state(tmp_path / "s.json", 0) == load_state(STATE, 0)


def test_snapshot_of_a_running_cluster_can_be_planned_and_explained(tmp_path):
    beat = state_pb2.HeartbeatRequest(
        node_id="n1",
        node_type="small",
        total_resources={"CPU": 2},
        available_resources={"CPU": 2},
        idle_duration={"seconds": 600},
        waiting_bundles=[{"resources": {"GPU": 1}}],
    )
    with server(tmp_path, "run") as address, grpc.insecure_channel(address) as channel:
        env = {"HELIOSTAT_ADDRESS": address}
        assert heliostat("snapshot", env=env).returncode == 1
        token = [("authorization", f"Bearer {find_token()}")]
        stub = state_pb2_grpc.StateServiceStub(channel)
        node_id = stub.Heartbeat(beat, timeout=30, metadata=token).node_id
        (tmp_path / "s.json").write_text(heliostat("snapshot", env=env).stdout)
        wait_until(lambda: "READ_ONLY" in heliostat("why", env=env).stdout, "an explanation")
        about_node = heliostat("why", node_id.hex()[:8], env=env).stdout
        about_type = json.loads(heliostat("why", "small", "-o", "json", env=env).stdout)
        unknown = heliostat("why", "nobody", env=env)
    assert "(small) is RUNNING, and stays: with no config" in about_node
    assert about_type["plan"]["kept"][0]["reason"]["code"] == "READ_ONLY"
    assert (unknown.returncode, "'nobody' is no node" in unknown.stderr) == (1, True)
    result = heliostat("plan", "--config", CONFIG, "--state", tmp_path / "s.json", "-o", "json")
    plan, (listed,) = (
        json.loads(result.stdout),
        json.loads((tmp_path / "s.json").read_text())["nodeStates"],
    )
    assert (plan["launch"], plan["terminate"]) == ({"gpu": 1}, [listed["nodeId"]])


def test_plan_says_what_thinly_spread_work_would_save_on_fewer_nodes(tmp_path):
    types = {"head": {"resources": {}}, "big": {"resources": {"CPU": 16}, "max_workers": 9}}
    provider = {"type": "process", "heliostat": {"prices": {"big": 2}}}
    config = {"head_node_type": "head", "max_workers": 9, "provider": provider}
    (tmp_path / "c.yaml").write_text(json.dumps(config | {"available_node_types": types}))
    common = {"rayNodeTypeName": "big", "status": "RUNNING", "totalResources": {"CPU": 16}}
    nodes = [
        common | {"instanceId": f"i-{n}", "availableResources": {"CPU": 16 - used}}
        for n, used in enumerate([2, 5, 8, 16])
    ]
    (tmp_path / "s.json").write_text(json.dumps({"nodeStates": nodes}))
    files = ["--config", tmp_path / "c.yaml", "--state", tmp_path / "s.json"]
    plan = json.loads(heliostat("plan", *files, "-o", "json").stdout)
    (note,) = plan["notes"]
    assert (note["code"], plan["terminate"]) == ("UNDERUSED", [])
    assert note["reason"].startswith(
        'the work on 3 nodes of type "big" would fit on one node, which would save 4.00 an hour, '
        "or 2,920.00 a month"
    )
