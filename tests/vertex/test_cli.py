"""`heliostat cluster` as processes, each with its own embedded service, against the stand-in."""

import json
import os
import pty
import signal
import subprocess

import grpc
import pytest

from tests.e2e.processes import HELIOSTAT
from tests.support.programs import ROOT
from tests.support.waiting import wait_until
from tests.vertex.site import HEAD, pool, resource
from tests.vertex.standin import DELETE, LOCATION, PARENT, PROJECT, QUOTA, UPDATE

PLACE = ("--project", PROJECT, "--location", LOCATION)
POOL = "worker-pool1"
SPEC = """
cluster_name: demo
worker_node_types:
  - {machine_type: n1-standard-8, node_count: 2, accelerator_type: NVIDIA_TESLA_T4, accelerator_count: 1}
"""  # noqa: E501


@pytest.fixture
def spec(tmp_path, monkeypatch):
    monkeypatch.setenv("HELIOSTAT_STATE_DIR", str(tmp_path / "state"))
    monkeypatch.delenv("HELIOSTAT_CLUSTER_ADDRESS", raising=False)
    # Without xdist, pytest imports readline, which gives child processes COLUMNS=80.
    monkeypatch.setenv("COLUMNS", "240")
    (path := tmp_path / "spec.yaml").write_text(SPEC)
    return path


@pytest.fixture
def terminal():
    """The end that the test types into, and the end that is a command's standard input."""
    ours, theirs = pty.openpty()
    yield ours, theirs
    os.close(ours)
    os.close(theirs)


def store(vertex, head, workers):
    vertex.store(resource(pool(HEAD, "n1-standard-16", head), pool(POOL, "n1-standard-8", workers)))


def begin(*words, stdin=subprocess.DEVNULL):
    command = [HELIOSTAT, "cluster", *map(str, words)]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=stdin, stdout=pipe, stderr=pipe, text=True)


def cluster(*words, status=0, **options):
    with begin(*words, **options) as process:
        out, err = process.communicate(timeout=120)
    assert process.returncode == status, out + err
    return out, err


def test_dry_run_needs_no_credentials_and_writes_nothing(spec):
    example = ROOT / "examples" / "vertex" / "cluster.yaml"
    out, _ = cluster("create", "--provider=vertex", "--file", example, *PLACE, "--dry-run")
    assert json.loads(out)["parent"] == f"projects/{PROJECT}/locations/{LOCATION}"
    assert not (spec.parent / "state").exists()


@pytest.mark.slow
def test_creation_that_is_left_is_picked_up_by_a_later_command(vertex, spec):
    vertex.hold = True
    with begin("create", "--file", spec, *PLACE) as first:
        wait_until(lambda: vertex.pending, "the creation")
        vertex.report("waiting for\x1b[2J machines")
        while "waiting for" not in (said := first.stderr.readline()):
            assert said
        assert "\x1b" not in said
        first.send_signal(signal.SIGINT)
        assert first.wait(60) == 130
        assert "heliostat cluster get demo --wait --project" in first.stderr.read()
    with begin("get", "demo", "--wait", *PLACE, "-o", "json") as second:
        assert "Creating demo" in second.stderr.readline()
        vertex.finish()
        out, err = second.communicate(timeout=60)
    assert json.loads(out)["state"] == "CLUSTER_STATE_RUNNING"
    assert "the cluster has Ray 2.47 and this machine has" in err

    vertex.hold = False
    edited = json.loads(out)
    edited["vertex"]["worker_node_types"][0]["node_count"] = 5
    spec.write_text(json.dumps(edited))
    out, _ = cluster("update", "--file", spec)
    assert "1 x NVIDIA_TESLA_T4" in out
    assert vertex.counts("demo") == {"head-node": 1, "worker-pool1": 5}
    _, err = cluster("update", "--file", spec, status=1)
    assert "has changed since that etag" in err
    assert len(vertex.sent(UPDATE)) == 1


@pytest.mark.slow
def test_deletion_asks_on_a_terminal_and_reports_a_failure(vertex, spec, terminal):
    cluster("create", "--file", spec, *PLACE, "--no-wait")
    ours, theirs = terminal
    os.write(ours, b"n\n")
    _, err = cluster("delete", f"{PARENT}/persistentResources/demo", stdin=theirs, status=1)
    assert "2 workers) and all its work?" in err
    assert vertex.sent(DELETE) == []
    vertex.hold = True
    os.write(ours, b"y\n")
    with begin("delete", "demo", *PLACE, stdin=theirs) as deletion:
        wait_until(lambda: vertex.pending, "the deletion")
        vertex.fail(grpc.StatusCode.RESOURCE_EXHAUSTED, QUOTA)
        out, err = deletion.communicate(timeout=60)
    assert (deletion.returncode, out) == (1, "")
    assert QUOTA in err


@pytest.mark.slow
def test_update_asks_on_a_terminal_before_it_lowers_a_count(vertex, spec, terminal):
    ours, theirs = terminal
    store(vertex, head=3, workers=5)
    spec.write_text(
        "worker_node_types: [{machine_type: n1-standard-8, node_count: 4}, {node_count: 0}]"
    )
    os.write(ours, b"\n")
    _, err = cluster("update", "demo", "--file", spec, *PLACE, stdin=theirs, status=1)
    assert f"{POOL} goes from 5 to 4 workers" in err
    assert f"{HEAD} goes from 2 to 0 workers" in err
    assert vertex.sent(UPDATE) == []

    vertex.hold = True
    lower = "update", "demo", "--count", f"{POOL}=2", *PLACE, "--no-wait"
    os.write(ours, b"y\n")
    assert "[y/N]" in cluster(*lower, stdin=theirs)[1]
    assert "[y/N]" not in cluster(*lower, stdin=theirs)[1], "a repeat joins the first"
    vertex.finish()
    assert (vertex.counts("demo"), len(vertex.sent(UPDATE))) == ({HEAD: 3, POOL: 2}, 1)


@pytest.mark.slow
def test_update_does_not_ask_with_yes_or_with_no_terminal_or_for_growth(vertex, spec, terminal):
    store(vertex, head=1, workers=5)
    for count, flags, stdin in (
        (6, [], terminal[1]),
        (4, ["--yes"], terminal[1]),
        (3, [], subprocess.DEVNULL),
    ):
        _, err = cluster("update", "demo", f"--count={POOL}={count}", *flags, *PLACE, stdin=stdin)
        assert "[y/N]" not in err
        assert vertex.counts("demo")[POOL] == count


def test_pool_that_grows_while_the_question_is_open_is_not_lowered(vertex, spec, terminal):
    ours, theirs = terminal
    store(vertex, head=1, workers=3)
    with begin("update", "demo", "--count", f"{POOL}=2", *PLACE, stdin=theirs) as update:
        while "from 3 to 2" not in (said := update.stderr.readline()):
            assert said
        store(vertex, head=1, workers=9)
        os.write(ours, b"y\n")
        assert update.wait(60) == 1
        assert "run the command again" in update.stderr.read()
    assert vertex.sent(UPDATE) == []


@pytest.mark.slow
def test_wait_ends_as_an_operation_that_is_already_over(vertex, spec):
    vertex.store(resource(pool(HEAD, "n1-standard-16", 1)))
    vertex.hold = True
    cluster("update", "demo", "--count", f"{HEAD}=2", *PLACE, "--no-wait")
    vertex.fail(grpc.StatusCode.RESOURCE_EXHAUSTED, QUOTA)
    assert QUOTA in cluster("get", "demo", "--wait", *PLACE, status=1)[1]
    cluster("delete", "demo", *PLACE, "--no-wait")
    vertex.finish()
    assert cluster("get", "demo", "--wait", *PLACE)[0] == "demo is deleted.\n"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["create", "--file", "SPEC"], "for Vertex AI, give --project and --location"),
        (["create", "--file", os.devnull, *PLACE], "the file is empty"),
        (["delete", f"{PARENT}/persistentResources/a", "--project", "7"], "but --project is 7"),
        (["list", "--provider", "vertx"], "did you mean 'vertex'"),
        (["get", "demo", "--project", PROJECT], "needs --project and --location"),
        (["update", "demo", *PLACE], "say what to change"),
        (["update", "demo", *PLACE, "--count", "pool"], "a name, = and a whole number"),
        (["update", "demo", *PLACE, "--max", "pool=3"], "cannot change a pool's bounds"),
        (["delete", "demo", *PLACE, "--timeout", "soon"], "--timeout"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_gives_one_line_and_calls_nobody(vertex, spec, words, cause):
    _, err = cluster(*(spec if word == "SPEC" else word for word in words), status=2)
    assert cause in err
    assert (err.count("\n"), vertex.requests) == (1, [])
