"""Bad input is one line that names the cause, and the right exit status."""

import json

import pytest

from tests.cli.processes import heliostat, server
from tests.support.ports import free_address
from tests.support.waiting import wait_until

CONFIG = "provider: {type: %s}\nhead_node_type: h\navailable_node_types: {h: {}}\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run --listen 0.0.0.0:0", "needs a token"),
        ("run --listen 7460", "--listen: '7460' is not an address"),
        ("run --gcs-address auto", "--gcs-address: 'auto' is not an address"),
        ("serve autoscaler --state-address x:99999", "a port is at most 65535"),
        ("run --config {}/absent.yaml", "absent.yaml: No such file or directory"),
        ("run --config {}/asure.yaml", "provider.type is 'asure' (did you mean 'azure'?)"),
        ("run --config {}/process.yaml", "needs --gcs-address"),
        ("run --policy {}/process.yaml", "--policy needs --config"),
        ("run --token-file {}/empty", "is empty"),
        ("run --tls-cert {}/empty", "needs all of --tls-cert"),
        ("run --tls-cert {}/empty --tls-key {}/empty --tls-ca {}/empty", "not a PEM certificate"),
        ("run --state-dir {}/empty/x", "choose another --state-dir"),
        ("run --heartbeat-timeout nan", "--heartbeat-timeout is nan"),
        ("run --logging-format %(nope)s", "--logging-format"),
    ],
)
def test_bad_input_exits_2(tmp_path, words, message):
    for provider in ("asure", "process"):
        (tmp_path / f"{provider}.yaml").write_text(CONFIG % provider)
    (tmp_path / "empty").touch()
    args = [word.replace("{}", str(tmp_path)) for word in words.split()]
    listen = [] if "--listen" in args else ["--listen", "127.0.0.1:0"]
    result = heliostat(*args, *listen, env={"HELIOSTAT_STATE_DIR": str(tmp_path / "state")})
    assert (result.returncode, result.stdout) == (2, "")
    (line,) = result.stderr.splitlines()
    assert message in line


@pytest.mark.slow
def test_empty_token_variable_stops_a_server_and_not_a_client(tmp_path):
    env = {"HELIOSTAT_TOKEN": ""}
    refused = heliostat("run", "--listen", "127.0.0.1:0", "--state-dir", tmp_path / "no", env=env)
    assert (refused.returncode, "HELIOSTAT_TOKEN is empty" in refused.stderr) == (2, True)
    with server(tmp_path, "run") as address:
        status = heliostat("status", "--address", address, "--output", "json", env=env)
    assert "freshness" in json.loads(status.stdout)


def test_unreachable_server_is_one_line():
    address = free_address()
    result = heliostat("status", "--address", address, "--output", "json")
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.endswith(f"at {address}: connection refused\n")


@pytest.mark.slow
def test_second_heliostat_gets_neither_the_port_nor_the_journal(tmp_path):
    with server(tmp_path, "run") as address:
        same_port = heliostat("run", "--listen", address, "--state-dir", tmp_path / "other")
        same_folder = heliostat("run", "--listen", "127.0.0.1:0", "--state-dir", tmp_path / "state")
    assert (same_port.returncode, same_folder.returncode) == (1, 1)
    assert "Address already in use" in same_port.stderr
    assert "another Heliostat is using" in same_folder.stderr


def test_status_says_which_peer_is_missing_and_exits_1(tmp_path):
    nobody = free_address()
    peers = [
        word
        for name in ("state", "instances", "telemetry")
        for word in (f"--{name}-address", nobody)
    ]
    with server(tmp_path, "serve", "autoscaler", *peers) as address:

        def complaint():
            result = heliostat("status", "--address", address)
            return "cannot reach the instances service" in result.stdout and result

        assert wait_until(complaint, "a failed round").returncode == 1
