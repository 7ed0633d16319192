"""Commands with no flags, given the variables of Heliostat's own pods."""

import asyncio
import json
import subprocess
import sys

import pytest

from heliostat.api.autoscaler.v1 import autoscaler_pb2
from heliostat_cli.discovery import service_address
from tests.cli.processes import COMMAND, environment, heliostat
from tests.config.manifests import MANIFEST
from tests.services.stack import Stack
from tests.support.programs import ROOT

OTHER_POD = {"HELIOSTAT_AUTOSCALER_DEPLOYMENT": "ml/heliostat-autoscaler"}


@pytest.mark.parametrize(
    ("given", "env", "expected"),
    [
        (None, {}, "127.0.0.1:7460"),
        (None, {"HELIOSTAT_LISTEN": "0.0.0.0:9000"}, "127.0.0.1:9000"),
        (None, {"HELIOSTAT_LISTEN": "[::]:9000"}, "[::1]:9000"),
        (None, {"HELIOSTAT_LISTEN": "a:1", "HELIOSTAT_STATE_ADDRESS": "b:2"} | OTHER_POD, "b:2"),
        (None, {"HELIOSTAT_TELEMETRY_ADDRESS": "b:2"}, "127.0.0.1:7460"),
        ("c:3", {"HELIOSTAT_STATE_ADDRESS": "b:2"} | OTHER_POD, "c:3"),
    ],
)
def test_address_of_a_service(given, env, expected, monkeypatch):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    assert str(service_address(given, "the state service")) == expected


@pytest.mark.parametrize("words", ["why gpu", "check"])
def test_pod_that_may_not_ask_names_the_one_that_may(words):
    done = heliostat(*words.split(), env=OTHER_POD)
    (sentence,) = done.stderr.splitlines()
    assert done.returncode == 1
    assert sentence.endswith(f"kubectl exec -n ml deploy/heliostat-autoscaler -- heliostat {words}")


@pytest.mark.parametrize("word", ["status", "check", "plan"])
def test_idle_sidecar_says_so_without_filling_its_small_memory(word):
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], word]
    env = environment({"HELIOSTAT_SIDECAR": "idle"})
    done = subprocess.run(command, capture_output=True, text=True, env=env, timeout=60)
    imported = {line.rpartition("|")[2].strip().split(".")[0] for line in done.stderr.splitlines()}
    assert (done.returncode, "this sidecar is idle" in done.stderr) == (1, True)
    assert not imported & {"google", "grpc", "numpy", "yaml"}


def test_check_outside_a_pod_reads_what_is_piped_in():
    def check(text):
        options = {"capture_output": True, "text": True, "env": environment(), "timeout": 60}
        return subprocess.run([*COMMAND, "check"], input=text, **options)

    assert check(MANIFEST).stdout.startswith("RayCluster team/demo")
    assert ((empty := check("")).returncode, "give a FILE" in empty.stderr) == (2, True)


async def test_plan_is_the_running_clusters_and_has_the_keys_of_a_plan_from_files(tmp_path):
    stack = Stack(tmp_path)
    (dearer := tmp_path / "policy").write_text("prices: {gpu: 50}\nmax_price_per_hour: 160")

    async def plan(*words):
        env = {"HELIOSTAT_LISTEN": stack.peer.address}
        done = await asyncio.to_thread(heliostat, "plan", "-o", "json", *words, env=env)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    async with stack.running():
        await stack.beat("head", waiting=[(2, {"GPU": 1})])
        await stack.until_states(STARTING=2)
        await stack.peer.call(stack.autoscaler.Pause, autoscaler_pb2.PauseRequest())
        await stack.beat("head", waiting=[(4, {"GPU": 1})])
        await stack.until(stack.status, lambda status: status.plan.launches, "a plan to launch")
        live, capped = await plan(), await plan("--policy", dearer)
        examples = ROOT / "examples"
        from_files = await plan(
            "--config", examples / "cluster.yaml", "--state", examples / "state.json"
        )
    # The two that are on their way are not bought again.
    assert (live["launch"], capped["launch"]) == ({"gpu": 2}, {"gpu": 1})
    assert live.keys() == from_files.keys()
