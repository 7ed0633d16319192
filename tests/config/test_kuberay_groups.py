"""What a RayCluster's fields come to, and what is said about them."""

import copy
import random
import re

import pytest
import yaml

from heliostat.config.diagnostics import DiagnosticCode
from heliostat.config.kuberay.cluster import cluster_config
from heliostat.config.loading import cluster_config_with_policy, parse_config
from heliostat.config.parsing.document import Document
from heliostat.errors import InvalidInputError
from heliostat.model.resources import UNIT, to_floats
from heliostat.wire.spec import read_spec, write_spec
from tests.config.manifests import MANIFEST, edited
from tests.support.programs import ROOT

SLOT = r"""'"{\"slot\": 2}"'"""
PARAMS = "    rayStartParams:\n"
LIMITS = "{cpu: 1500m, memory: 1G}\n"
SMALL = "    maxReplicas: 4\n"
HEAD_LIMITS = "          resources: {limits: {cpu: 2, memory: 4Gi}}\n"
V2_VARIABLE = f"{HEAD_LIMITS}          env: [{{name: RAY_enable_autoscaler_v2, value: '1'}}]\n"
SLICE = (
    "{cpu: 1, google.com/tpu: 4}\n        nodeSelector: {cloud.google.com/gke-tpu-accelerator: "
    "tpu-v4-podslice, cloud.google.com/gke-tpu-topology: 2x2x2}\n"
)


def read(*pairs):
    return parse_config(edited(*pairs), "m.yaml")


def added(field):
    return SMALL, f"{SMALL}    {field}\n"


def test_cluster_is_read_whole():
    config = read()
    spec, (head, small, gpu) = config.spec, config.spec.node_types.values()
    assert (config.kind, config.namespace, config.warnings) == ("RayCluster", "team", ())
    assert (spec.name, spec.provider_type, spec.head_node_type) == ("demo", "kuberay", head.name)
    assert (spec.max_workers, spec.idle_timeout_s, spec.upscaling_speed) == (6, 120, 1000)
    assert (head.name, head.resources) == ("headgroup", {"memory": 4 * 2**30 * UNIT})
    assert to_floats(small.resources) == {"CPU": 2, "memory": 1e9, "slot": 2}
    assert (small.min_workers, small.max_workers, small.labels) == (1, 4, {"zone": "east"})
    assert (gpu.idle_timeout_s, gpu.priority) == (5, 3)
    assert gpu.labels == {"ray.io/accelerator-type": "T4"}
    assert read_spec(write_spec(spec)) == spec
    assert cluster_config(Document("API", yaml.safe_load(MANIFEST), None)).spec == spec


@pytest.mark.parametrize(
    ("old", "new", "name", "amount"),
    [
        ("1500m", "1e1", "CPU", 10),
        ("1500m", "010", "CPU", 8),
        ("1500m", "2.0", "CPU", 2),
        ("1500m", "'0.1'", "CPU", 1),
        ("1G", "1.5Gi", "memory", 3 * 2**29),
        ("1G", "'2E9'", "memory", 2 * 10**9),
        (LIMITS, "{cpu: 0}\n            requests: {cpu: 3}\n", "CPU", 3),
        (LIMITS, "{cpu: 5}\n            requests: {cpu: 3}\n", "CPU", 5),
        (PARAMS, f"{PARAMS}      num-cpus: '7'\n", "CPU", 7),
        ("memory: 1G", "nvidia.com/mig-1g.5gb: 2", "GPU", 2),
        ("memory: 1G", "nvidia.com/gpu: 1, amd.com/gpu: 3", "GPU", 3),
        ("memory: 1G", "aws.amazon.com/neuroncore: 2", "neuron_cores", 2),
        (f"{PARAMS}      resources: {SLOT}", "    resources: {Cpu: '9'}", "CPU", 9),
        (SLOT, """'''{"a b": 3}'''""", "a b", 3),
        (SLOT, """|\n        '{"a": 3}'""", "a", 3),
    ],
)
def test_resource_is_what_the_pod_gets(old, new, name, amount):
    config = read((old, new))
    assert (config.spec.node_types["small"].resources[name], config.warnings) == (amount * UNIT, ())


def test_tpu_head_resource_is_counted_once_for_each_replica():
    single = read((LIMITS, SLICE)).spec.node_types["small"]
    assert (single.resources["TPU-v4-16-head"], single.first_host_resources) == (UNIT, {})
    config = read((LIMITS, SLICE), added("numOfHosts: 2"))
    several = config.spec.node_types["small"]
    assert (several.min_workers, several.max_workers, several.hosts_per_replica) == (2, 8, 2)
    assert several.first_host_resources == {"TPU-v4-16-head": UNIT}
    assert "TPU-v4-16-head" not in several.resources
    assert config.declared["small"].resources["TPU-v4-16-head"] == 1


@pytest.mark.parametrize(
    ("old", "new", "line", "field", "cause"),
    [
        ("minReplicas: 1", "minReplicas: 5", 21, "minReplicas", "stops reconciling the whole"),
        ("minReplicas: 1", "minReplicas: -1", 21, "minReplicas", "must be 0 or more"),
        ("maxReplicas: 4", "maxReplicas: 3000000000", 22, "maxReplicas", "2147483647"),
        ("maxReplicas: 4", "maxReplica: 4", 22, "maxReplica", "did you mean 'maxReplicas'"),
        (*added("numOfHosts: 0"), 23, "numOfHosts", "must be 1 or more"),
        ("east", "n", 23, "labels.zone", "must be text, not False; put it in quotes"),
        ("east", "1e3", 23, "labels.zone", "must be text, not 1000"),
        ("east", "far east", 23, "labels.zone", "up to 63 letters"),
        ("zone", "Example.com/zone", 23, "labels.Example.com/zone", "lower-case DNS name"),
        (SLOT, """'{"slot":2}'""", 25, "rayStartParams.resources", "a JSON object in quotes"),
        (SLOT, """'"{"slot": 2}"'""", 25, "rayStartParams.resources", "a JSON object in quotes"),
        (SLOT, SLOT.replace("slot", "GPU"), 25, "rayStartParams.resources", "set num-gpus"),
        (SLOT, SLOT.replace("2", "NaN"), 25, "rayStartParams.resources", "slot must be from 0"),
        (f"resources: {SLOT}", "memory: 1Gi", 25, "rayStartParams.memory", "a whole number"),
        (*added("resources: {cpu: '1', CPU: '2'}"), 23, "resources.CPU", "'cpu' sets CPU too"),
        ("1G", "1GB", 31, "resources.limits.memory", "must be a quantity"),
        ("cpu: 1500m, ", "", 30, "containers[0].resources", "number of CPUs is not known"),
    ],
)
def test_faulty_group_is_named_with_its_field_and_set_aside(old, new, line, field, cause):
    config = read((old, new))
    spec, fault = config.spec, config.diagnostics[0]
    assert (list(spec.node_types), spec.max_workers) == (["headgroup", "gpu"], 2)
    assert (spec.set_aside, fault.code, fault.group) == (("small",), "GROUP_SET_ASIDE", "small")
    assert config.warnings[0].startswith(f"m.yaml, line {line}: spec.workerGroupSpecs[0].")
    assert (fault.field.endswith(field), cause in fault.message) == (True, True), fault


@pytest.mark.parametrize(
    ("old", "new", "left", "aside"),
    [
        ("groupName: gpu", "groupName: small", ["headgroup"], ("small",)),
        ("groupName: gpu", "groupName: headgroup", ["small"], ("headgroup",)),
        ("groupName: gpu", "groupName: a b", ["headgroup", "small"], ("a b",)),
        ("groupName: gpu", "replicas: 1", ["headgroup", "small"], ()),
        ('num-cpus: "0"', "num-cpus: none", ["small", "gpu"], ("headgroup",)),
    ],
)
def test_other_groups_outlive_a_bad_name_or_head(old, new, left, aside):
    config = read((old, new))
    assert (list(config.spec.node_types), config.spec.set_aside) == (left, aside)
    assert not config.sound


@pytest.mark.parametrize(
    ("old", "new", "code", "field"),
    [
        (PARAMS, f"{PARAMS}      labels: a=b\n", "OPERATOR_REJECTS", "rayStartParams.labels"),
        ("2.60.0", "2.55.1", "OPERATOR_REJECTS", "priority"),
        ("Seconds: 120", "Seconds: -1", "OPERATOR_REJECTS", "Options.idleTimeoutSeconds"),
        (HEAD_LIMITS, V2_VARIABLE, "OPERATOR_REJECTS", "env[0]"),
        (LIMITS, f"{LIMITS}        restartPolicy: Always\n", "OPERATOR_REJECTS", "restartPolicy"),
        ('num-cpus: "0"', "num-cpus: 0", "API_SERVER_REJECTS", "num-cpus"),
        ("1500m", "1.5", "API_SERVER_REJECTS", "limits.cpu"),
        ("maxReplicas: 4", "maxReplicas: '4'", "API_SERVER_REJECTS", "maxReplicas"),
        ("idleTimeoutSeconds: 120", "upscalingMode: fast", "API_SERVER_REJECTS", "upscalingMode"),
        ("idleTimeoutSeconds: 120", "idleTimeoutSecond: 1", "API_SERVER_REJECTS", "TimeoutSecond"),
        ("name: demo", "name: Demo", "API_SERVER_REJECTS", "metadata.name"),
        ("Autoscaling: true", "Autoscaling: false", "AUTOSCALING_OFF", "enableInTreeAutoscaling"),
        (": v2", ": v2\n    env: [{name: AUTOSCALER_MAX_LAUNCH_BATCH}]", "NOT_HONOURED", "env[0]"),
        (*added("colour: red"), "NOT_HONOURED", "colour"),
        (*added("maxReplicas: 4"), "CONFLICT", "maxReplicas"),
        ("memory: 1G", "google.com/tpu: 4", "NO_TPU_HEAD", "nodeSelector"),
        (SLOT, SLOT.replace("2", "0.5"), "POD_MAY_FAIL", "rayStartParams.resources"),
        ("groupName: gpu", "groupName: gpu_a", "POD_MAY_FAIL", "groupName"),
        (LIMITS, f"{LIMITS}          args: [ray start]\n", "OWN_COMMAND", "containers[0]"),
    ],
)
def test_setting_is_remarked_on_and_its_group_stays(old, new, code, field):
    config = read((old, new))
    (remark,) = [each for each in config.diagnostics if each.severity != "info"]
    assert (remark.code, remark.field.endswith(field)) == (code, True), remark
    assert (config.warnings, config.spec.max_workers) == ((remark.sentence,), 6)
    assert config.sound == (not code.endswith("REJECTS"))


def test_groups_resources_win_a_conflict_that_the_operator_rejects():
    config = read(added("resources: {CPU: '9'}"), (PARAMS, f"{PARAMS}      num-cpus: '7'\n"))
    assert config.declared["small"].resources == {"CPU": 9, "memory": 10**9}
    codes = [each.code for each in config.diagnostics if each.group == "small"]
    assert codes == ["OPERATOR_REJECTS", "CONFLICT", "CONFLICT"]


def test_need_for_v2_is_met_by_the_variable_and_is_a_warning_without_autoscaling():
    no_version = ("    version: v2\n", "")
    assert not read(no_version).sound
    assert read(no_version, (HEAD_LIMITS, V2_VARIABLE)).warnings == ()
    manual = read(no_version, ("Autoscaling: true", "Autoscaling: false"))
    assert (manual.sound, manual.diagnostics[0].code) == (True, "NEEDS_V2")


def test_suspension_means_no_pods():
    whole = read(("\nspec:", "\nspec:\n  suspend: true"))
    assert {(x.min_workers, x.max_workers) for x in whole.spec.node_types.values()} == {(0, 0)}
    assert (whole.spec.max_workers, whole.sound) == (0, True)
    one = read(added("suspend: true"))
    assert (one.spec.max_workers, one.diagnostics[0].code) == (2, "OPERATOR_REJECTS")


def test_field_of_a_newer_api_server_does_not_set_its_group_aside():
    data = yaml.safe_load(edited(added("maxReplicas2: 4")))
    config = cluster_config(Document("API", data, None))
    assert (config.sound, config.diagnostics[0].code) == (True, "NOT_HONOURED")


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@pytest.mark.slow
def test_any_damage_gives_a_usable_spec_or_a_clear_error():
    text = edited(
        (LIMITS, SLICE),
        (HEAD_LIMITS, V2_VARIABLE),
        added("numOfHosts: 2147483647"),
        ("team", "team\n  annotations: {heliostat/policy: 'prices: {gpu: 1}'}"),
    )
    junk = [None, True, -1, 2**31 - 1, 10**400, 0.5, float("nan"), "", "\ud800", "'", "1e999"]
    junk += ["9" * 5000, "[" * 2000, [], [None], [[1]], {}, {"name": []}, {1: 2}, {"\ud800": "1"}]
    rng, original, outcomes = random.Random(0), yaml.safe_load(text), set()
    for _ in range(1500):
        data = copy.deepcopy(original)
        for holder, key in rng.sample(list(places(data)), rng.randint(1, 2)):
            holder[key] = copy.deepcopy(rng.choice(junk))
        try:
            config = cluster_config_with_policy(Document("API", data, None))
        except InvalidInputError:
            outcomes.add("refused")
        else:
            assert read_spec(write_spec(config.spec)).node_types == config.spec.node_types
            assert all(each.encode().startswith(b"API") for each in config.warnings)
            outcomes.add(config.sound)
    assert outcomes >= {"refused", False}


def test_every_diagnostic_code_is_described():
    page = (ROOT / "docs" / "kuberay-config.md").read_text()
    listed = re.findall(r"^\| `(\w+)` \| (error|warning|info) \|", page, re.M)
    assert listed == [(code, code.severity) for code in DiagnosticCode]
