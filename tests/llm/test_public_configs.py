"""Public Serve configs and edge cases, against what Ray 2.60's own builders made of them."""

import json

import pytest

from heliostat.errors import InvalidInputError
from heliostat.model.accelerators import KNOWN
from tests.llm.commands import application, fit, report, serve, written
from tests.support.programs import ROOT, missing

FIXTURES = ROOT.parent / "shared/fixtures/llm"
# Ray's messages are its own, so ours are held to the key at fault.
REFUSED_AT = {
    "min-only": "autoscaling_config.min_replicas",
    "fixed-and-autoscaling": "num_replicas: give a number",
    "fixed-zero": "num_replicas: must be",
    "strategy-only": "placement_group_config: give exactly one",
    "unknown-accelerator": "accelerator_type: .*RTX4090",
    "unknown-key": "replicas: unknown key",
    "local-lora": "dynamic_lora_loading_path",
    "bundles-in-deployment-config": "deployment_config.placement_group_bundles",
}


def cases(name):
    path = FIXTURES / name
    return list(json.loads(path.read_text()).items()) if path.exists() else []


def test_fixtures_are_all_there():
    if not FIXTURES.exists():
        missing(f"{FIXTURES} is not there")
    assert (len(cases("expected.json")), len(cases("edge-cases.json"))) == (9, 22)
    assert set(json.loads((FIXTURES / "accelerator-types.json").read_text())) == KNOWN


def assert_as_in_ray(found, expected):
    for kind in ("models", "other_deployments"):
        for ours, rays in zip(found[kind], expected[kind], strict=True):
            wanted = {key: value for key, value in rays.items() if not key.startswith("agent_")}
            assert {key: ours[key] for key in wanted} == wanted
    agents = [each["agent_2_60"] for each in expected["models"]]
    scaling = [each for each in agents if each["use_autoscaling"]]
    for tag, key, among in [
        ("NUM_REPLICAS", "num_replicas", agents),
        ("JSON_MODE_NUM_REPLICAS", "num_replicas", agents),
        ("TENSOR_PARALLEL_DEGREE", "tensor_parallel_degree", agents),
        ("GPU_TYPE", "gpu_type", agents),
        ("NUM_GPUS", "num_gpus", agents),
        ("AUTOSCALING_MIN_REPLICAS", "min_replicas", scaling),
        ("AUTOSCALING_MAX_REPLICAS", "max_replicas", scaling),
    ]:
        assert found["tags"][f"LLM_SERVE_{tag}"] == ",".join(str(each[key]) for each in among)
    assert [each["uses_lora"] for each in found["models"]] == [x["use_lora"] for x in agents]


@pytest.mark.parametrize("case", cases("expected.json"), ids=lambda case: case[0])
def test_public_config_is_read_as_ray_builds_it(case):
    name, expected = case
    found = report(FIXTURES / name)
    assert_as_in_ray(found, expected)
    assert any("kv_transfer_config" in each for each in found["warnings"]) == ("note" in expected)


@pytest.mark.parametrize("bare", [False, True])
@pytest.mark.parametrize("case", cases("edge-cases.json"), ids=lambda case: case[0])
def test_edge_case_is_read_or_refused_as_by_ray(case, bare, tmp_path):
    name, expected = case
    config = expected["llm_config"]
    path = written(tmp_path / "m.yaml", config) if bare else serve(tmp_path, application(config))
    if "rejected" in expected:
        with pytest.raises(InvalidInputError, match=REFUSED_AT[name]):
            report(path)
    else:
        assert_as_in_ray(report(path), expected)


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("ray-service.*")), ids=lambda path: path.name)
def test_public_service_fits_its_own_cluster_with_no_room_to_upgrade(path):
    status, found = fit(path)
    verdicts = [case["fits"] for case in found["cases"].values()]
    assert (status, verdicts) == (0, [True, True, False])
    assert found["cases"]["maximum"]["gpus"] == report(path)["gpus_at_max"]
