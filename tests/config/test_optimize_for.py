"""What the user wrote holds exactly, unless they also wrote `optimize_for`."""

import pytest
import yaml

from heliostat.config.loading import parse_config
from heliostat.errors import InvalidInputError
from heliostat.wire.spec import read_spec, write_spec
from heliostat_instances.providers.ray_plugin.launcher import read_launcher


def launcher(policy, own=None, provider="process", **keys):
    types = {"head": {"resources": {}}, "a": {"resources": {"CPU": 1}}}
    types["b"] = {"resources": {"CPU": 2}, "idle_timeout_s": own}
    file = {
        "provider": {"type": provider, "region": "us-east-1", "heliostat": policy},
        "head_node_type": "head",
        "available_node_types": {k: x | {"node_config": {}} for k, x in types.items()},
    }
    return parse_config(yaml.safe_dump(file | keys), "cluster.yaml", read_launcher=read_launcher)


def manifest(options):
    pod = {"spec": {"containers": [{"name": "ray", "resources": {"limits": {"cpu": 1}}}]}}
    spec = {
        "autoscalerOptions": options,
        "headGroupSpec": {"template": pod},
        "workerGroupSpecs": [{"groupName": "a", "maxReplicas": 2, "template": pod}],
    }
    cluster = {"apiVersion": "ray.io/v1", "kind": "RayCluster", "metadata": {"name": "c"}}
    return parse_config(yaml.safe_dump(cluster | {"spec": spec}), "cluster.yaml")


def learnt(config):
    spec = read_spec(write_spec(config.spec))
    return [name for name in "ab" if spec.learns_idle_timeout(name)]


@pytest.mark.parametrize("provider", ["process", "aws"])
def test_only_idle_timeouts_that_the_file_leaves_out_are_learnt(provider):
    assert learnt(launcher({}, provider=provider)) == ["a", "b"]
    assert learnt(launcher({}, provider=provider, idle_timeout_minutes=5)) == []


def test_node_type_keeps_its_own_idle_timeout():
    assert learnt(launcher({}, own=30)) == ["a"]


def test_manifest_without_an_idle_timeout_learns_one():
    assert learnt(manifest({})) == ["a"]
    assert learnt(manifest({"idleTimeoutSeconds": 60})) == []


def test_optimize_for_replaces_stated_timeouts_and_deadlines_and_says_so():
    policy = {"optimize_for": "balanced", "gang_deadline_s": 10, "start_timeout_s": 99}
    config = launcher(policy, own=30, idle_timeout_minutes=5)
    assert learnt(config) == ["a", "b"]
    assert (config.spec.policy.gang_deadline_s, config.spec.policy.start_timeout_s) == (None, 99)
    assert any("gang_deadline_s is not used" in each.message for each in config.diagnostics)


def test_unknown_value_is_refused_with_the_known_ones():
    with pytest.raises(InvalidInputError, match=r"optimize_for.*cost.*balanced.*speed"):
        launcher({"optimize_for": "fast"})
