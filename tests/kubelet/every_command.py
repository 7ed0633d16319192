"""Runs every command with no flags in one of Heliostat's containers, as `kubectl exec` does."""

from typing import NamedTuple

from tests.cli.test_help import COMMANDS
from tests.support.programs import ROOT

SERVE_CONFIG = (ROOT / "examples/llm/serve.yaml").read_text()
WORKLOAD = "{version: 1, duration: 5m, work: [{name: a, resources: {CPU: 1}, count: 1, runs: 1m}]}"


class Expected(NamedTuple):
    needs: str
    """The service that it asks, or `raycluster` if it reads that, or nothing."""
    status: int
    words: str
    arguments: str = ""
    stdin: str = ""


EXPECTED = {
    "status": Expected("autoscaler", 0, "is healthy"),
    "top": Expected("autoscaler", 0, " RUNNING: "),
    "why": Expected("autoscaler", 0, "HEAD"),
    "plan": Expected("autoscaler", 0, "Plan: "),
    "savings": Expected("autoscaler", 0, "Nothing is worth changing"),
    "shadow": Expected("autoscaler", 1, "shadow mode"),
    "pause": Expected("autoscaler", 0, "scaling is paused"),
    "resume": Expected("autoscaler", 0, "The pause has ended"),
    "cost": Expected("telemetry", 0, "headgroup"),
    "snapshot": Expected("state", 0, '"nodeStates"'),
    "llm record": Expected("telemetry", 0, "Recorded 2", "-", SERVE_CONFIG),
    "llm list": Expected("telemetry", 0, "chat-70b"),
    "llm remove": Expected("telemetry", 0, "Removed", "assistants"),
    "llm report": Expected("", 0, "chat-70b", "-", SERVE_CONFIG),
    "llm fit": Expected("raycluster", 1, "does not fit", "-", SERVE_CONFIG),
    "check": Expected("raycluster", 0, "Sound. Errors: 0"),
    "simulate": Expected("raycluster", 0, "Cost of workers", "/dev/shm/input", WORKLOAD),
    "token": Expected("", 0, ""),
    "demo": Expected("", 2, "The container image has no Ray"),
    "cluster list": Expected("", 0, "no clusters"),
}
WIDE = ("snapshot", "llm list", "llm report")
# These start a server, or act on a cluster that the user must name.
NOT_FOR_EXEC = ("run", "serve", "hub", "ui", "fill-secrets", "adopt", "unadopt", "cluster")

REACHED_FROM = {
    "autoscaler": {"autoscaler", "state", "telemetry", "raycluster"},
    "instances": {"state", "telemetry", "raycluster"},
    "telemetry": {"state", "telemetry"},
    "state": {"state"},
}


def run_every_command(namespace, pod, container):
    """The container is a sidecar or one of the chart's."""
    names = {name.partition(" ")[2] for name, x in COMMANDS.items() if not hasattr(x, "commands")}
    assert {each for each in names if not each.startswith(NOT_FOR_EXEC)} <= EXPECTED.keys()
    wrong = {}
    for name, (needs, status, words, arguments, stdin) in EXPECTED.items():
        line = f"heliostat {name} {arguments}".strip()
        if needs and needs not in REACHED_FROM[container]:
            status, words = 1, f"-n {namespace.name} deploy/heliostat-autoscaler -- {line}"
        script = f"cat >{arguments} && {line}" if arguments.startswith("/") else line
        done = namespace.exec(pod, container, "bash", "-c", script, stdin=stdin, check=False)
        text = " ".join((done.stdout + done.stderr).split())
        fits = name in WIDE or max(map(len, done.stdout.split("\n"))) <= 80
        is_clean = fits and "Traceback" not in text
        if not (done.returncode == status and text and words in text and is_clean):
            wrong[name] = done.returncode, done.stdout, done.stderr
    assert not wrong, wrong
