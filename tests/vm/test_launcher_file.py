"""`heliostat check` reads a launcher file as Ray does, and contacts nothing."""

import importlib.util
import json
import subprocess
import sys
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import pytest
import yaml

from heliostat.config.loading import parse_config
from heliostat.errors import InvalidInputError, UnsupportedError
from heliostat_instances.providers.factory import make_provider, make_source
from heliostat_instances.providers.ray_plugin import internals
from heliostat_instances.providers.ray_plugin.launcher import read_launcher
from tests.cli.processes import environment
from tests.support.ray_version import IS_OLDEST

RAY = Path(importlib.util.find_spec("ray").origin).parent
DEFAULTS = sorted(RAY.glob("autoscaler/*/defaults.yaml"))
# It exits at once, since a library could swallow an exception.
OFFLINE = """
import os, runpy, sys

def forbid(event, arguments):
    if event.startswith(("socket.connect", "socket.send", "socket.getaddr", "socket.gethostby")):
        os.write(2, f"{event} {arguments}".encode())
        os._exit(99)

sys.addaudithook(forbid)
runpy.run_module("heliostat_cli", run_name="__main__")
"""
AWS = "provider: {type: aws, region: us-west-2}\n"
TYPES = """
head_node_type: head
available_node_types:
  head: {resources: {CPU: 0}, node_config: {}}
  small: {resources: {CPU: 2}, node_config: {}}
"""
LEGACY = """
min_workers: 1
max_workers: 3
head_node: {InstanceType: m5.large}
worker_nodes: {InstanceType: m5.xlarge, resources: {CPU: 4}}
"""
LOCAL = "provider: {type: local, head_ip: 127.0.0.1, worker_ips: [127.0.0.2, 127.0.0.3]}\n"


def check_offline(path):
    command = [sys.executable, "-c", OFFLINE, "check", path, "--output=json"]
    done = subprocess.run(command, capture_output=True, text=True, env=environment(), timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


def read(text):
    return parse_config(text, "cluster.yaml", None, read_launcher=read_launcher)


def limits(config):
    return {name: (t.min_workers, t.max_workers) for name, t in config.spec.node_types.items()}


def said(config):
    return " ".join(each.sentence for each in config.diagnostics)


def bootstrapped(text, **added):
    """As `ray up` gives it to the head."""
    prepared = internals.load().prepare_config(yaml.safe_load(text))
    return json.dumps(prepared | {"no_restart": False} | added)


def test_rays_defaults_are_found():
    assert {"aws", "gcp", "azure", "local"} <= {path.parent.name for path in DEFAULTS}


@pytest.mark.slow
@pytest.mark.parametrize("path", DEFAULTS, ids=lambda path: path.parent.name)
def test_defaults_that_ray_ships_are_sound(path):
    if IS_OLDEST and path.parent.name == "spark":
        pytest.skip("this Ray ships these defaults, but does not read them itself")
    report = check_offline(path)
    types = yaml.safe_load(path.read_text()).get("available_node_types", ["local.cluster.node"])
    assert (report["sound"], set(report["node_types"])) == (True, set(types))
    warnings = {each["code"] for each in report["diagnostics"] if each["severity"] != "info"}
    assert warnings <= {"NO_RESOURCES"}


def test_rays_remarks_on_a_legacy_file_stay_out_of_the_json(tmp_path):
    (path := tmp_path / "cluster.yaml").write_text(AWS + LEGACY)
    report = check_offline(path)
    assert report["node_types"]["ray-legacy-worker-node-type"] == {
        "min_workers": 1,
        "max_workers": 3,
        "resources": {"CPU": 4, "memory": int(0.7 * 16 * 2**30)},
        "labels": {},
    }
    assert not report["diagnostics"]


def test_what_the_file_leaves_out_comes_from_the_plugins_defaults():
    config = read(AWS)
    assert limits(config) == {"ray.head.default": (0, 0), "ray.worker.default": (0, 2)}
    assert "ray start" in config.launcher["worker_start_ray_commands"][-1]


def test_legacy_file_may_lack_its_head_node():
    config = read(AWS + "worker_nodes: {InstanceType: m5.xlarge}\nmin_workers: 1")
    assert limits(config)["ray-legacy-worker-node-type"] == (1, 2)


@pytest.mark.parametrize(
    "rest", [TYPES, "head_node: {InstanceType: m5.large}"], ids=["typed", "no-worker-nodes"]
)
def test_minimum_that_ray_drops_is_named(rest):
    assert "not honoured: min_workers" in said(read(f"{AWS}min_workers: 1\n{rest}"))


@pytest.mark.parametrize(
    ("rest", "expected"),
    [("", (2, 2)), ("min_workers: '1'", (1, 2)), ("min_workers: 0\nmax_workers: 9", (0, 2))],
    ids=["all", "quoted", "capped"],
)
def test_bare_hosts_are_one_type_that_their_number_limits(rest, expected):
    assert limits(read(LOCAL + rest)) == {"local.cluster.node": expected}


@pytest.mark.parametrize("text", [AWS + TYPES, AWS + LEGACY, LOCAL], ids=["aws", "legacy", "local"])
def test_file_reads_the_same_after_ray_up_has_prepared_it(text):
    text += "setup_commands: [both]\nworker_setup_commands: [worker]\n"
    # `ray up` leaves the head's role here on AWS.
    added = {} if text.startswith(LOCAL) else {"head_node": {"IamInstanceProfile": {"Arn": "a"}}}
    before, after = read(text), read(bootstrapped(text, **added))
    # It also fills in an idle timeout, which cannot be told from one that the user wrote.
    assert after.spec == replace(before.spec, idle_timeout_is_default=False)
    assert after.launcher["worker_setup_commands"] == ["both", "worker"]
    assert [each.code for each in after.diagnostics] == [each.code for each in before.diagnostics]


def test_numbers_may_be_quoted():
    typed = TYPES.replace("{CPU: 2}", "{CPU: '2'}, min_workers: '1'")
    config = read(f"{AWS}max_workers: '7'\nidle_timeout_minutes: '2'{typed}")
    assert (limits(config)["small"], config.spec.idle_timeout_s) == ((1, 7), 120)
    assert config.declared["small"].resources == {"CPU": 2}


def test_blank_setting_takes_the_default_but_blank_commands_stay_blank():
    blanks = "max_workers:\ndocker:\nfile_mounts:\nsetup_commands:\nworker_setup_commands:"
    config = read(AWS + blanks + TYPES + "  blank:\n    resources:\n    max_workers:\n")
    assert limits(config) == {"head": (0, 0), "small": (0, 2), "blank": (0, 2)}
    assert config.launcher["worker_setup_commands"] == []


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("provider: {type: local}", "`head_ip` and list of `worker_ips`"),
        (LOCAL + TYPES, "available_node_types is not supported for on-premise"),
        (AWS + "max_workers: many", "max_workers"),
        (AWS + TYPES + "  broken: 3", "available_node_types.broken"),
        (AWS + TYPES + "setup_commands: one", "setup_commands"),
        (AWS + TYPES + "auth_mode: tokn", "auth_mode.*must be token or disabled"),
    ],
    ids=["no-hosts", "typed-hosts", "limit", "entry", "commands", "auth-mode"],
)
def test_fault_is_named(text, words):
    with pytest.raises(InvalidInputError, match=words):
        read(text)


def test_what_rays_schema_refuses_is_named_without_its_value():
    config = read(AWS + TYPES + "auth: {ssh_user: [hunter2]}")
    assert "auth.ssh_user" in said(config)
    assert "hunter2" not in said(config)


def without_ray(patch):
    def version(name):
        raise metadata.PackageNotFoundError(name)

    patch.setattr(metadata, "version", version)
    return r"install the `ray` extra"


def without_a_private_module(patch):
    patch.setitem(sys.modules, "ray.autoscaler._private.updater", None)
    return r"Ray \S+ lacks a private part.*updater"


@pytest.fixture(params=[without_ray, without_a_private_module])
def cause(request, monkeypatch):
    internals.load.cache_clear()
    return request.param(monkeypatch)


def test_without_rays_code_a_whole_file_is_checked_but_not_run(cause, tmp_path):
    (path := tmp_path / "cluster.yaml").write_text(AWS + TYPES)
    assert limits(config := read(AWS + TYPES))["small"] == (0, 2)
    assert "the plugin's defaults are not applied" in said(config)
    with pytest.raises(UnsupportedError, match=cause):
        make_provider(make_source(path, None, None), None, tmp_path, None)


def test_without_rays_code_a_file_that_leans_on_it_says_so(cause):
    with pytest.raises(InvalidInputError, match=cause):
        read(AWS + LEGACY)


def test_bare_hosts_can_be_launched_before_any_has_shown_its_size(tmp_path):
    provider = {"type": "local", "head_ip": "127.0.0.1", "worker_ips": ["127.0.0.2"]}
    (path := tmp_path / "hosts.yaml").write_text(json.dumps({"provider": provider}))
    config = make_source(path, None, None).initial
    (hosts,) = config.spec.node_types.values()
    assert (hosts.unknown, config.warnings) == (["CPU", "GPU", "memory"], ())
