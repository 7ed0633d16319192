"""Whatever users call things, the commands and config lines say exactly that."""

import ast
import shlex
import subprocess
import sys
from dataclasses import replace
from unittest.mock import Mock

import pytest
import yaml

from heliostat.savings import steps
from tests.savings.advised import actor, inputs_for
from tests.support.values import node, node_type, on_provider, spec_of

NAMES = ["it's", 'a "b"', "$(id) `id` !!", "a\nb\\", "é\u2028😀", "no", "1e3", "x: {y} #", "-n"]
GPU = node_type("gpu", {"GPU": 1})


def words_of(command):
    """As a real shell splits it."""
    printed = subprocess.check_output(["sh", "-c", f"printf '%s\\0' {command}"], text=True)
    return printed.split("\0")[:-1]


@pytest.mark.parametrize("provider", ["aws", "kuberay"])
@pytest.mark.parametrize("name", NAMES)
def test_actors_name_reaches_ray_unchanged(name, provider):
    spec = replace(on_provider(spec_of(GPU), provider), namespace="ml")
    holder = actor(node("a", GPU), {}, name, ray_namespace=name * 2)
    (step,) = steps.end_holders(inputs_for(spec), [holder], "End it")
    *start, program = words_of(step.command)
    last = ast.parse(program).body[-1]
    texts = [x.value for x in ast.walk(last) if isinstance(x, ast.Constant)]
    assert (texts, step.command.isprintable()) == ([name, name * 2, holder.id], True)
    prefix = "kubectl -n ml exec head -- " if provider == "kuberay" else ""
    assert start == shlex.split(f"{prefix}python -c")


def test_command_spares_a_newer_actor_of_the_same_name_and_passes_over_one_that_is_gone(
    monkeypatch,
):
    gone, renewed, same = (actor(node("a", GPU), {}, name) for name in ("gone", "renewed", "same"))
    live = {"renewed": Mock(_actor_id=b"newer"), "same": Mock(_actor_id=bytes.fromhex(same.id))}
    ray = Mock(get_actor=lambda name, namespace: live[name])
    ray.util.list_named_actors.return_value = [{"name": x, "namespace": "search"} for x in live]
    monkeypatch.setitem(sys.modules, "ray", ray)
    (step,) = steps.end_holders(inputs_for(spec_of(GPU)), [gone, renewed, same], "End it")
    exec(words_of(step.command)[-1], {})
    ray.kill.assert_called_once_with(live["same"])


@pytest.mark.parametrize("name", NAMES)
def test_node_types_name_is_read_back_from_the_config_lines(name):
    (step,) = steps.set_minimum(spec_of(replace(GPU, name=name)), name, 2)
    assert yaml.safe_load(step.config) == {"available_node_types": {name: {"min_workers": 2}}}


def test_no_patch_is_given_where_a_faulty_group_hides_the_groups_position():
    spec = replace(on_provider(spec_of(GPU), "kuberay"), set_aside=("faulty",))
    (step,) = steps.set_minimum(spec, "gpu", 0)
    assert yaml.safe_load(step.config)["workerGroupSpecs"] == [
        {"groupName": "gpu", "minReplicas": 0}
    ]
