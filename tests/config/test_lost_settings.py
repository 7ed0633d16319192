"""A policy or a limit that would be lost gets a warning, and a sound file gets none."""

import json
import re

import pytest
import yaml

from heliostat.config.kuberay.manifest import CLUSTER_SPEC_KEYS
from heliostat.config.loading import load_config, parse_config
from heliostat.config.parsing.document import Document
from heliostat.errors import InvalidInputError
from heliostat_instances.providers.ray_plugin import internals
from heliostat_instances.providers.ray_plugin.launcher import read_launcher
from tests.config.manifests import MANIFEST, check, edited
from tests.support.programs import ROOT

CAP = "max_price_per_hour: 7"
FROM_A_MAP = {"name": "HELIOSTAT_POLICY", "valueFrom": {"configMapKeyRef": {"key": "policy"}}}
VM_CLUSTER = """
provider: {type: aws, region: eu-west-1}
max_workers: 20
head_node_type: head
available_node_types:
  head: {node_config: {InstanceType: m6i.large}, resources: {CPU: 0}}
  big: {node_config: {InstanceType: g6.xlarge}, resources: {CPU: 4}, max_workers: 9}
"""


def variable(value, name="HELIOSTAT_POLICY"):
    return {"name": name, "value": value}


def manifest(kind="RayCluster", annotations=None, env=(), **options):
    spec = yaml.safe_load(MANIFEST)["spec"]
    spec["autoscalerOptions"] |= {"env": list(env), **options}
    for key in reversed(CLUSTER_SPEC_KEYS[kind]):
        spec = {key: spec}
    return {"kind": kind, "metadata": {"name": "demo", "annotations": annotations}} | spec


def read(given, **more):
    text = given if isinstance(given, str) else json.dumps(given)
    return parse_config(text, "c.yaml", read_launcher=read_launcher, **more)


def cap(config):
    return config.spec.policy.max_price_per_hour


def vm_cluster(*path, **added):
    section = whole = yaml.safe_load(VM_CLUSTER)
    for key in path:
        section = section.setdefault(key, {})
    section |= added
    return whole


@pytest.mark.parametrize("kind", CLUSTER_SPEC_KEYS)
def test_variable_gives_the_policy_to_every_kind(kind):
    config = read(manifest(kind, env=[variable(CAP)]))
    assert (cap(config), config.warnings) == (7, ())


@pytest.mark.parametrize(
    ("entry", "image", "words"),
    [
        (variable("scale-up-only", "HELIOSTAT_MOD"), "heliostat", "did you mean 'HELIOSTAT_MODE'"),
        (variable("/state", "heliostat_state_dir"), "heliostat", "'HELIOSTAT_STATE_DIR'"),
        (variable("x", "HELIOSTAT_TOKNE"), "heliostat", "did you mean 'HELIOSTAT_TOKEN'"),
        (variable("shadow", "HELIOSTAT_MODE"), "heliostat", "nothing scales the cluster"),
        (variable(CAP), "rayproject/ray:2.61.0", "ignores HELIOSTAT_POLICY"),
    ],
)
def test_variable_that_the_sidecar_would_not_follow_gets_a_warning(entry, image, words):
    (warning,) = read(manifest(env=[entry], image=image)).warnings
    assert words in warning


def test_variables_that_a_server_reads_get_no_warning():
    folders = [ROOT / "services" / each for each in ("heliostat_cli", "heliostat_server")]
    sources = [path for folder in folders for path in folder.rglob("*.py")]
    names = {n for path in sources for n in re.findall(r'"(HELIOSTAT_\w+)"', path.read_text())}
    assert len(names) > 10
    # None of these gives the sidecar a policy, so a warning about them is right.
    names -= {"HELIOSTAT_POLICY_FILE", "HELIOSTAT_CHART_POLICY", "HELIOSTAT_DEFAULT_POLICY"}
    env = [variable("x", name) for name in sorted(names)]
    assert read(manifest(env=env)).warnings == ()


def test_flag_comes_before_the_variable_and_the_variable_before_the_annotation():
    both = manifest(annotations={"heliostat/policy": "max_price_per_hour: 1"}, env=[variable(CAP)])
    config = read(both)
    (warning,) = config.warnings
    assert (cap(config), "heliostat/policy is not used, since" in warning) == (7, True)
    config = read(both, policy=Document.parse("max_price_per_hour: 3", "flag.yaml"))
    assert (cap(config), len(config.warnings)) == (3, 2)


def test_two_places_that_agree_are_no_trouble():
    annotations = {"heliostat/policy": '{"max_price_per_hour": 7}'}
    assert read(manifest(annotations=annotations, env=[variable(CAP)])).warnings == ()


def test_last_of_two_entries_counts_as_in_kubernetes():
    config = read(manifest(env=[variable("max_price_per_hour: 1"), variable(CAP)]))
    assert (cap(config), "env[0].value is not used" in config.warnings[0]) == (7, True)


@pytest.mark.parametrize("entry", [FROM_A_MAP, variable("max_price_per_hour: $(BUDGET)")])
def test_value_that_only_the_pod_gets_is_said_to_be_unseen(entry):
    config = read(manifest(annotations={"heliostat/policy": CAP}, env=[entry]))
    unseen, displaced = config.warnings
    assert cap(config) is None
    assert "cannot be seen here" in unseen
    assert "heliostat/policy: this policy is not used" in displaced


def test_env_from_gets_a_note_and_no_warning():
    config = read(manifest(envFrom=[{"configMapRef": {"name": "any"}}]))
    assert (config.diagnostics[-1].code, config.warnings) == ("POLICY_UNSEEN", ())


def test_variable_that_names_a_file_is_refused():
    with pytest.raises(InvalidInputError, match=r"env\[0\].value: must hold the policy itself"):
        read(manifest(env=[variable("/etc/policy.yaml")]))


def test_variable_in_the_environment_replaces_a_launcher_files_policy(tmp_path, monkeypatch):
    (path := tmp_path / "c.yaml").write_text(
        json.dumps(vm_cluster("provider", heliostat={"max_price_per_hour": 1}))
    )
    monkeypatch.setenv("HELIOSTAT_POLICY", CAP)
    config = load_config(path, read_launcher=read_launcher)
    assert (cap(config), "provider.heliostat is not used" in config.warnings[0]) == (7, True)


def test_annotation_of_a_cron_job_is_not_applied_and_a_place_that_works_is_named(tmp_path):
    given = manifest("RayCronJob", {"heliostat/policy": "prices: {gpu: 2}"})
    (path := tmp_path / "m.yaml").write_text(json.dumps(given))
    status, report = check(path)
    found = report["diagnostics"][0]
    assert (status, report["planning"]["gpu"]["price_source"]) == (0, "rate_card")
    assert found["severity"] == "warning"
    assert found["message"].endswith("in spec.jobTemplate.rayClusterSpec.autoscalerOptions.env")


@pytest.mark.parametrize(("kind", "warned"), [("RayService", 1), ("RayJob", 0), ("RayCluster", 0)])
def test_annotation_of_a_rayservice_applies_but_its_edits_do_not(kind, warned):
    config = read(manifest(kind, {"heliostat/policy": CAP}))
    assert (cap(config), len(config.warnings)) == (7, warned)
    assert all("a later edit" in each for each in config.warnings)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("heliostat.io/policy", "{}"),
        ("heliostat.ray.io/policy", "{}"),
        ("Heliostat/Policy", "{}"),
        ("heliostat-policy", "{}"),
        ("heliostat/policies", "{}"),
        ("helistat/polcy", "{}"),
        ("ray.io/heliostat-policy", "{}"),
        ("heliostat/config", "{}"),
        ("heliostat.example.com/max-price-per-hour", "7"),
        ("ray.io/policy", CAP),
    ],
)
def test_misspelt_annotation_is_named(key, value):
    (warning,) = read(manifest(annotations={key: value})).warnings
    assert f"{key}: this policy is not used (did you mean 'heliostat/policy'?)" in warning


@pytest.mark.parametrize("name", ["HELIOSTAT_POLCY", "heliostat_policy", "HELIOSTAT_POLICY_FILE"])
def test_misspelt_variable_is_named(name):
    (warning,) = read(manifest(env=[variable("{}", name)])).warnings
    assert "did you mean 'HELIOSTAT_POLICY'?" in warning


@pytest.mark.parametrize(
    "path",
    [
        "metadata",
        "metadata.labels",
        "metadata.annotation",
        "spec.metadata.annotations",
        "spec.rayClusterSpec.headServiceAnnotations",
        "spec.rayClusterSpec.headGroupSpec.template.metadata.annotations",
    ],
)
def test_annotation_in_another_place_is_named(path):
    section = given = manifest("RayJob")
    for key in path.split("."):
        section = section.setdefault(key, {})
    section["heliostat/policy"] = CAP
    (warning,) = read(given).warnings
    assert f"{path}.heliostat/policy: this policy is not used (nothing reads it here)" in warning


def test_variable_on_rays_container_is_named():
    given = manifest()
    given["spec"]["headGroupSpec"]["template"]["spec"]["containers"][0]["env"] = [variable(CAP)]
    (warning,) = read(given).warnings
    assert "containers[0].env[0]: this policy is not used" in warning


def test_other_peoples_annotations_and_our_other_variables_get_no_warning():
    annotations = {
        "heliostat/policy": CAP,
        "checksum/heliostat-policy": "0a1b",
        "example.com/heliostat-owner": "ml-platform",
        "helm.sh/resource-policy": "keep",
        "example.com/billing": "prices: list\nteam: ml",
    }
    annotations["kubectl.kubernetes.io/last-applied-configuration"] = json.dumps(annotations)
    env = [variable("x", f"HELIOSTAT_{each}") for each in ("SIDECAR", "MODE", "STATE_DIR")]
    given = manifest(annotations=annotations, env=env)
    given["metadata"]["managedFields"] = [{"f:annotations": {"f:heliostat/policy": {}}}]
    given["metadata"]["labels"] = {"heliostat": "on"}
    assert read(given).warnings == ()


@pytest.mark.parametrize(
    ("path", "added", "advice"),
    [
        ("provider", {"heliostats": {"prices": {}}}, "did you mean 'provider.heliostat'"),
        ("provider", {"policy": {"prices": {}}}, "did you mean 'provider.heliostat'"),
        ("auth", {"heliostat": {"prices": {}}}, "did you mean 'provider.heliostat'"),
        ("metadata.annotations", {"heliostat/policy": CAP}, "did you mean 'provider.heliostat'"),
        ("provider", {"max_price_per_hour": 7}, "belongs under provider.heliostat"),
        ("provider", {"max_workers": 7}, "belongs at the top of the file"),
        ("available_node_types.big.node_config", {"max_workers": 1}, "directly under its node"),
        ("available_node_types.big.resources", {"max_workers": 1}, "directly under its node"),
    ],
)
def test_setting_in_the_wrong_section_of_a_launcher_file_is_named(path, added, advice):
    (warning,) = read(vm_cluster(*path.split("."), **added)).warnings
    assert advice in warning


@pytest.mark.parametrize(
    ("resources", "advice"),
    [
        ({"gpu": 1}, "'GPU' was probably meant"),
        ({"num_gpus": 1}, "'GPU' was probably meant"),
        ({"nvidia.com/gpu": 1}, "'GPU' was probably meant"),
        ({"Tpu": 4}, "'TPU' was probably meant"),
        ({"neuron-cores": 2}, "'neuron_cores' was probably meant"),
        ({"Memory": 2**34}, "'memory' was probably meant"),
        ({"memory_gb": 16}, "'memory' was probably meant"),
        ({"accelerator-type:L4": 1}, "'accelerator_type:L4' was probably meant"),
        ({"accelerator_type:h100": 1}, "'accelerator_type:H100' was probably meant"),
        ({"memory": 16}, "memory is in bytes"),
        ({"memory": 16_384}, "memory is in bytes"),
        ({"object_store_memory": 2}, "object_store_memory is in bytes"),
        ({"CPU": 4000}, "not millicores"),
        ({"GPU": 4, "gpu": 1, "gpu_node": 1, "memory": 2**30, "CPU": 192}, None),
    ],
)
def test_resource_of_a_node_type_that_is_not_what_was_meant(resources, advice):
    warnings = read(vm_cluster("available_node_types", "big", "resources", **resources)).warnings
    assert [advice in each for each in warnings] == [True] * bool(advice)


@pytest.mark.parametrize(
    ("old", "new", "advice"),
    [
        (r"\"slot\"", r"\"gpu\"", "'GPU' was probably meant"),
        ('"accelerator_type:T4"', "tpu", "'TPU' was probably meant"),
        ("nvidia.com/gpu", "nvidia.com/GPU", "'nvidia.com/gpu' was probably meant"),
        ("memory: 8Gi", "memory: 8", "is written 16Gi"),
        ("memory: 8Gi", "memory: 512m", "so this is 1 byte;"),
        ('num-cpus: "0"', 'memory: "16"', "memory is in bytes"),
        ('num-cpus: "0"', 'object-store-memory: "2"', "object_store_memory is in bytes"),
        ('num-cpus: "0"', 'num_gpus: "1"', "'num-gpus' was probably meant"),
    ],
)
def test_resource_of_a_group_that_is_not_what_was_meant(old, new, advice):
    (warning,) = read(edited((old, new))).warnings
    assert advice in warning


def test_spare_capacity_in_the_wrong_name_or_unit_is_named():
    policy = "spare: [{resources: {gpu: 1}}, {resources: {memory: 4}}, {resources: {slot: 1}}]"
    name, unit = read(manifest(env=[variable(policy)])).warnings
    assert ("'GPU' was probably meant" in name, "memory is in bytes" in unit) == (True, True)


def test_default_maximum_that_caps_a_node_type_is_named_on_the_head_too():
    given = vm_cluster()
    assert read(given | {"max_workers": 2}).warnings == ()
    del given["max_workers"]
    on_the_head = internals.load().prepare_config(vm_cluster(max_workers=2)) | {"no_restart": False}
    for each in (given, given | {"provider": {"type": "process"}}, on_the_head):
        assert any("default of 2 workers" in w and "(big: 9)" in w for w in read(each).warnings)
    del given["available_node_types"]["big"]["max_workers"]
    assert read(given).warnings == ()


@pytest.mark.parametrize(("provider", "is_refused"), [("aws", False), ("azure", True)])
def test_ray_is_said_to_refuse_missing_resources_only_if_it_does_not_fill_them_in(
    provider, is_refused
):
    given = vm_cluster("provider", type=provider)
    del given["available_node_types"]["big"]["resources"]
    assert ("RAY_FAILS" in [each.code for each in read(given).diagnostics]) == is_refused
