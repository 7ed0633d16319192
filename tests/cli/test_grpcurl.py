"""Every server can be found out and called with grpcurl alone."""

import json
import subprocess

import pytest
import trustme

from heliostat.rpc.default_token import find_token
from tests.cli.processes import heliostat, server
from tests.support.programs import program
from tests.support.waiting import wait_until

OWN = {
    "state": "heliostat.api.state.v1.StateService",
    "autoscaler": "heliostat.api.autoscaler.v1.AutoscalerService",
    "instances": "heliostat.api.instances.v1.InstancesService",
    "telemetry": "heliostat.api.telemetry.v1.TelemetryService",
}
RAYS = "ray.rpc.autoscaler.AutoscalerStateService"
HEALTH = "grpc.health.v1.Health/Check"


def grpcurl(address, *words, flags=None, body=None):
    flags = flags or ("-plaintext", "-H", f"authorization: Bearer {find_token()}")
    data = ["-d", json.dumps(body)] if body is not None else []
    command = [
        program("grpcurl"),
        "-connect-timeout",
        "3",
        *map(str, flags),
        *data,
        address,
        *words,
    ]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


@pytest.mark.slow
@pytest.mark.parametrize("name", OWN)
def test_each_service_starts_alone_with_health_and_reflection(tmp_path, name):
    with server(tmp_path, "serve", name) as address:
        listed = grpcurl(address, "list").stdout.split()
        assert set(listed) & set(OWN.values()) == {OWN[name]}
        for service in listed:
            assert "rpc " in grpcurl(address, "describe", service).stdout
        answer = grpcurl(address, HEALTH, body={"service": OWN[name]})
        assert json.loads(answer.stdout) == {"status": "SERVING"}


def test_client_in_any_language_describes_a_cluster_and_sees_it_in_status(tmp_path):
    beat = {
        "node_id": "n1",
        "node_type": "[red]a\x1b[2Jb",
        "total_resources": {"CPU": 2},
        "waiting_bundles": [{"resources": {"CPU": 1}, "count": 6}],
    }
    with server(tmp_path, "run") as address:
        assert grpcurl(address, f"{OWN['state']}/Heartbeat", body=beat).returncode == 0
        assert '"count": "6"' in grpcurl(address, f"{RAYS}/GetClusterResourceState").stdout
        refusal = grpcurl(address, f"{RAYS}/DrainNode", body={"node_id": "AAAA", "reason": 1})
        assert "InvalidArgument" in refusal.stderr

        def status():
            data = json.loads(heliostat("status", "--address", address, "-o", "json").stdout)
            return data["demand"] and data["plan"]["unmet"] and data

        data = wait_until(status, "a round on the heartbeat")
        text = heliostat("status", env={"HELIOSTAT_ADDRESS": address})
    assert (data["healthy"], data["provider_type"]) == (True, "read-only")
    assert (data["demand"][0]["count"], data["usage"]["CPU"]) == (6, {"used": 2, "total": 2})
    assert text.returncode == 0
    assert r"[red]a\x1b[2Jb" in text.stdout
    assert "with no config to act on, Heliostat only observes" in text.stdout


def test_token_guards_every_call_but_the_health_check(tmp_path):
    (tmp_path / "token").write_text("s3cret-value\r\n")
    with server(tmp_path, "run", "--token-file", tmp_path / "token") as address:
        assert "Unauthenticated" in grpcurl(address, "list").stderr
        right = ["-plaintext", "-H", "authorization: Bearer s3cret-value"]
        assert RAYS in grpcurl(address, "list", flags=right).stdout
        reflect_only = ["-plaintext", "-reflect-header", right[-1]]
        assert "SERVING" in grpcurl(address, HEALTH, flags=reflect_only).stdout
        for method in (f"{OWN['state']}/WatchSnapshot", f"{OWN['instances']}/ApplyPlan"):
            assert "Unauthenticated" in grpcurl(address, method, flags=reflect_only).stderr
        wrong = heliostat("status", "--address", address, env={"HELIOSTAT_TOKEN": "s3cret"})
        assert (wrong.returncode, "token is missing or wrong" in wrong.stderr) == (1, True)
        env = {"HELIOSTAT_TOKEN": "s3cret-value", "HELIOSTAT_ADDRESS": address}
        wait_until(lambda: heliostat("status", env=env).returncode == 0, "a healthy status")
    assert "s3cret" not in (tmp_path / "output").read_text()


@pytest.mark.slow
def test_mutual_tls_admits_only_certificates_from_the_same_ca(tmp_path):
    write_guard = trustme.CA()
    write_guard.cert_pem.write_to_path(tmp_path / "ca")
    flags = {}
    for name, issuer in (("ours", write_guard), ("foreign", trustme.CA())):
        leaf = issuer.issue_cert("localhost")
        leaf.cert_chain_pems[0].write_to_path(tmp_path / f"{name}.crt")
        leaf.private_key_pem.write_to_path(tmp_path / f"{name}.key")
        flags[name] = [
            "--tls-cert",
            tmp_path / f"{name}.crt",
            "--tls-key",
            tmp_path / f"{name}.key",
        ]
        flags[name] += ["--tls-ca", tmp_path / "ca"]
    with server(tmp_path, "run", *flags["ours"]) as address:
        status = ["status", "--address", address.replace("127.0.0.1", "localhost")]
        wait_until(lambda: heliostat(*status, *flags["ours"]).returncode == 0, "a healthy status")
        for refused in (heliostat(*status, *flags["foreign"]), heliostat(*status)):
            assert (refused.returncode, len(refused.stderr.splitlines())) == (1, 1)
        trusting = ["-cacert", tmp_path / "ca", "-servername", "localhost"]
        assert grpcurl(address, "list", flags=trusting).returncode != 0
        presenting = [*trusting, "-cert", tmp_path / "ours.crt", "-key", tmp_path / "ours.key"]
        assert RAYS in grpcurl(address, "list", flags=presenting).stdout
