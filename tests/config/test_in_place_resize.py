"""Reading the annotation `ray.io/ippr`."""

import json

import pytest
import yaml

from heliostat.config.loading import parse_config
from heliostat.model.resources import to_floats
from heliostat.wire.spec import read_spec, write_spec
from tests.kubernetes.kueue import elastic, queued
from tests.kubernetes.manifests import group, ray_cluster, template

LIMITS = {"max-cpu": 4, "max-memory": "8Gi", "resize-timeout": 60}
RESTARTS = template({"cpu": "1", "memory": "1Gi"})
RESTARTS["spec"]["containers"][0]["resizePolicy"] = [
    {"resourceName": "memory", "restartPolicy": "RestartContainer"}
]


def read(annotation, **fields):
    text = annotation if isinstance(annotation, str) else json.dumps({"groups": annotation})
    groups = group("small", **fields), group("other")
    manifest = ray_cluster("demo", *groups, annotations={"ray.io/ippr": text})
    return parse_config(yaml.safe_dump(manifest), "m.yaml")


def resizable(config):
    return {name for name, each in config.spec.node_types.items() if each.resize}


def only_fault(config):
    (fault,) = [each for each in config.diagnostics if each.severity != "info"]
    assert fault.code == "RESIZE_OFF"
    assert config.spec.max_workers == 20
    return f"{fault.field}: {fault.message}"


@pytest.mark.parametrize(("given", "cpus"), [(4, 4), ("4", 4), (2.5, 2.5), ("1500m", 1.5)])
def test_limits_are_read_and_reach_the_other_services(given, cpus):
    config = read({"small": LIMITS | {"max-cpu": given}})
    small = config.spec.node_types["small"]
    assert (resizable(config), config.warnings) == ({"small"}, ())
    assert to_floats(small.resize.largest) == {"CPU": cpus, "memory": 8 * 2**30}
    assert (small.resize.timeout_s, to_floats(small.resources)["CPU"]) == (60, 1)
    assert read_spec(write_spec(config.spec)) == config.spec


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("{groups: {}}", "ray.io/ippr: is not JSON"),
        ("[" * 100_000, "ray.io/ippr: is not JSON"),
        ("[]", "must be a mapping"),
        ('{"small": {}}', "groups: this key is required"),
    ],
    ids=["not JSON", "too deep", "a list", "no groups"],
)
def test_annotation_that_cannot_be_read_resizes_nothing_and_scaling_goes_on(text, said):
    config = read(text)
    assert said in only_fault(config)
    assert not resizable(config)


@pytest.mark.parametrize(
    ("entry", "fields", "said"),
    [
        ({"smal": LIMITS}, {}, "no such group (did you mean 'small'?)"),
        ({"small": {"max-cpu": 4}}, {}, "max-memory: this key is required"),
        ({"small": LIMITS | {"max-memory": "8GB"}}, {}, "max-memory: must be a quantity"),
        ({"small": LIMITS | {"max-cpu": "1e30"}}, {}, "max-cpu: must be a quantity"),
        ({"small": LIMITS | {"max-cpu": True}}, {}, "max-cpu: must be a quantity"),
        ({"small": LIMITS | {"resize-timeout": 0}}, {}, "resize-timeout: must be greater than 0"),
        ({"small": LIMITS | {"max-cpu": 1, "max-memory": 8}}, {}, "above the {1 CPU, 1 GiB"),
        ({"small": LIMITS}, {"rayStartParams": {"num-cpus": "1"}}, "num-cpus: this fixes"),
        ({"small": LIMITS}, {"resources": {"CPU": "1"}}, "resources.CPU: this fixes"),
        ({"small": LIMITS}, {"template": template({"cpu": "1"})}, "needs a memory request"),
        ({"small": LIMITS}, {"template": RESTARTS}, "restartPolicy: must be NotRequired"),
        ({"headgroup": LIMITS}, {}, "headGroupSpec.rayStartParams.num-cpus: this fixes"),
    ],
)
def test_fault_in_one_group_leaves_the_others_resizable(entry, fields, said):
    config = read(entry | {"other": LIMITS}, **fields)
    assert said in only_fault(config)
    assert resizable(config) == {"other"}


@pytest.mark.parametrize("whole_cluster", [False, True])
def test_no_pod_is_resized_under_kueue(whole_cluster):
    annotations = {"ray.io/ippr": json.dumps({"groups": {"small": LIMITS}})}
    small = group("small") if whole_cluster else queued(group("small"))
    manifest = ray_cluster("demo", small, annotations=annotations)
    config = parse_config(yaml.safe_dump(elastic(manifest) if whole_cluster else manifest), "m")
    (fault,) = [each for each in config.diagnostics if each.code == "RESIZE_OFF"]
    assert "Kueue" in fault.message
    assert not resizable(config)
