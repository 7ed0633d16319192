"""A hub's certificate, and how its clients find their CA and their token."""

import asyncio
import base64
import contextlib
import stat
from datetime import UTC, datetime, timedelta

import pytest
import trustme

from heliostat.api.hub.v1 import hub_pb2, hub_pb2_grpc
from heliostat.errors import InvalidInputError, RefusedError, UnauthenticatedError, UnavailableError
from heliostat.rpc import certificates, hub_connection
from heliostat.rpc.address import Address
from heliostat.rpc.channel import Peer
from heliostat.rpc.default_token import find_token, token_path
from heliostat.rpc.hub_connection import HubConnection
from heliostat.rpc.server import Service
from heliostat_cli.hub_options import HubOptions
from heliostat_cli.hub_security_options import HubSecurityOptions
from heliostat_cli.options import SecurityOptions
from heliostat_server.hub_server import HubServer
from heliostat_telemetry.hub import own_certificate
from heliostat_telemetry.hub.grant import current_grant
from tests.security.signed_tokens import Issuer
from tests.support.ports import free_port
from tests.support.waiting import eventually

FULL = "the full token"
YEAR = timedelta(days=365)


class WhoAmI(Service, hub_pb2_grpc.HubServiceServicer):
    def __init__(self):
        self.is_served = asyncio.Event()

    async def run(self):
        self.is_served.set()

    def register(self, server):
        hub_pb2_grpc.add_HubServiceServicer_to_server(self, server)
        return ["heliostat.api.hub.v1.HubService"]

    async def ListHubClusters(self, request, context):
        return hub_pb2.ListHubClustersResponse(warnings=[current_grant.get().caller])


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(hub_connection, "PROJECTED_TOKEN", tmp_path / "projected")


@pytest.fixture
def serving(tmp_path):
    @contextlib.asynccontextmanager
    async def served(port=0, **flags):
        security, stop = HubSecurityOptions(**flags).hub_security(), asyncio.Event()
        async with HubServer(Address("127.0.0.1", port), security, tmp_path / "state") as hub:
            service = WhoAmI()
            task = asyncio.create_task(hub.serve([service], stop))
            await service.is_served.wait()
            try:
                yield hub
            finally:
                stop.set()
                await task

    return served


async def caller_of(peer):
    method = hub_pb2_grpc.HubServiceStub(peer.channel).ListHubClusters
    return (await peer.call(method, hub_pb2.ListHubClustersRequest())).warnings[0]


async def ask(address, **settings):
    async with HubConnection(str(address), **settings).peer() as peer:
        return await caller_of(peer)


def issue(folder, host="127.0.0.1", **validity):
    """The hub's flags for a certificate from a new CA, which is written to `ca.crt`."""
    authority = trustme.CA()
    leaf = authority.issue_cert(host, **validity)
    authority.cert_pem.write_to_path(folder / "ca.crt")
    leaf.cert_chain_pems[0].write_to_path(folder / "tls.crt")
    leaf.private_key_pem.write_to_path(folder / "tls.key")
    return {"tls_cert": folder / "tls.crt", "tls_key": folder / "tls.key"}


async def test_client_that_started_first_reaches_a_hub_with_no_flags_at_its_first_try(serving):
    port = free_port()
    async with HubConnection(f"127.0.0.1:{port}").peer() as peer:
        with pytest.raises(UnavailableError, match="connection refused"):
            await caller_of(peer)
        async with serving(port) as hub:
            assert await caller_of(peer) == await ask(f"localhost:{port}") == FULL
    for key in ("ca.key", "tls.key"):
        assert stat.S_IMODE(hub.ca_file.with_name(key).stat().st_mode) == 0o600


async def test_own_ca_and_default_token_are_for_this_user_and_for_loopback_only(serving):
    async with serving() as hub:
        remote = HubConnection(f"hub.example:{hub.address.port}")
        assert remote.tls().ca != hub.ca_file.read_bytes()
        async with remote.peer() as never_called:
            assert never_called.security.authorization(remote.address) is None
        (published,) = token_path().parent.glob("*.crt")
        published.chmod(0o666)
        with pytest.raises(UnavailableError, match="CA that is not trusted"):
            await ask(hub.address)


@pytest.mark.parametrize("form", ["--hub-ca", "PEM", "base64", "--tls-ca", "--address", "system"])
async def test_each_way_to_give_the_ca(form, serving, tmp_path, monkeypatch):
    ca_file = tmp_path / "ca.crt"
    async with serving(**issue(tmp_path)) as hub:
        address, pem = str(hub.address), ca_file.read_bytes()
        if form in ("PEM", "base64"):
            text = pem if form == "PEM" else base64.b64encode(pem)
            monkeypatch.setenv("HELIOSTAT_HUB_CA", text.decode())
        if form == "system":
            monkeypatch.setenv("SSL_CERT_FILE", str(ca_file))
        client = SecurityOptions(tls_ca=ca_file if form in ("--tls-ca", "--address") else None)
        options = HubOptions(hub_ca=ca_file if form == "--hub-ca" else None)
        if form == "--address":
            peer = Peer("the hub", address, client.security())
        else:
            peer = options.hub_connection(address, client).peer()
        async with peer:
            assert await caller_of(peer) == FULL


@pytest.mark.parametrize(
    ("certificate", "client", "message"),
    [
        (None, {}, "does not use TLS .*--hub-plaintext"),
        ({}, {"plaintext": True}, "a client without TLS .*leave out --hub-plaintext"),
        ({}, {"ca_file": None}, "CA that is not trusted here .*--hub-ca"),
        ({"host": "hub.example"}, {}, "does not name this host .*--tls-host"),
        ({"not_after": datetime.now(UTC) - YEAR}, {}, "has expired"),
        ({"not_before": datetime.now(UTC) + YEAR}, {}, "not valid yet"),
    ],
)
async def test_each_mismatch_is_named(certificate, client, message, serving, tmp_path):
    flags = issue(tmp_path, **certificate or {})
    async with serving(**{"plaintext": True} if certificate is None else flags) as hub:
        with pytest.raises(UnavailableError, match=message):
            await ask(hub.address, **{"ca_file": tmp_path / "ca.crt", **client})


async def test_given_certificate_is_replaced_without_a_restart(serving, tmp_path):
    async with serving(**issue(tmp_path)) as hub:
        issue(tmp_path)
        assert await ask(hub.address, ca_file=tmp_path / "ca.crt") == FULL


async def test_running_hub_renews_its_certificate_and_the_old_ca_still_serves(
    serving, tmp_path, monkeypatch
):
    monkeypatch.setattr(own_certificate, "CHECK_INTERVAL_S", 0.01)
    folder = tmp_path / "state" / "tls"
    async with serving(tls_host=["hub.example"]) as hub:
        (tmp_path / "old-ca.crt").write_bytes(hub.ca_file.read_bytes())
        hosts = own_certificate.host_names("127.0.0.1", ["hub.example"])
        assert {"localhost", "::1", "hub.example"} < set(hosts)
        ca_key = (folder / "ca.key").read_bytes()
        expired = certificates.renewed(ca_key, hosts, datetime.now(UTC) - 2 * YEAR, {})
        for name, content in expired.items():
            (folder / name).write_bytes(content)

        async def is_renewed():
            return (folder / "tls.crt").read_bytes() != expired["tls.crt"]

        await eventually(is_renewed, "a new certificate")
        assert await ask(hub.address, ca_file=tmp_path / "old-ca.crt") == FULL

        (folder / "ca.key").write_text("damaged")

        async def warnings():
            return hub.warnings()

        assert "remove it to get a new CA" in (await eventually(warnings, "a warning"))[0]
        (folder / "ca.key").write_bytes(ca_key)
    async with serving() as hub:
        assert await ask(hub.address, ca_file=tmp_path / "old-ca.crt") == FULL


async def test_token_file_is_followed_and_a_refused_new_token_falls_back(serving, tmp_path):
    (readers := tmp_path / "readers").write_text("readers: [{name: a, token: t, namespaces: []}]")
    (file := tmp_path / "projected").write_text("t\n")
    async with serving(readers=readers) as hub, HubConnection(str(hub.address)).peer() as peer:
        assert await caller_of(peer) == "the reader 'a'"
        file.write_text(find_token())
        assert await caller_of(peer) == FULL
        file.write_text("no longer vouched for")
        assert await caller_of(peer) == FULL
        with pytest.raises(UnauthenticatedError, match="the token is wrong"):
            await ask(hub.address)
        file.unlink()
        assert await caller_of(peer) == FULL


def test_server_never_sends_its_own_token_and_a_command_may(tmp_path, monkeypatch):
    def token(client=None, **flags):
        return HubOptions(**flags).hub_connection("127.0.0.1:7464", client).token()

    for name in ("own", "hubs", "projected"):
        (tmp_path / name).write_text(f"{name} file")
    monkeypatch.setenv("HELIOSTAT_TOKEN", "own variable")
    monkeypatch.setenv("HELIOSTAT_TOKEN_FILE", str(tmp_path / "own"))
    with_file = SecurityOptions(token_file=tmp_path / "own")
    assert token() == "projected file"
    assert (token(SecurityOptions()), token(with_file)) == ("own variable", "own file")
    (tmp_path / "projected").unlink()
    assert token() is None
    monkeypatch.setenv("HELIOSTAT_HUB_TOKEN", "hubs variable")
    assert token() == token(with_file) == "hubs variable"
    assert token(with_file, hub_token_file=tmp_path / "hubs") == "hubs file"


def test_token_for_the_api_server_is_never_sent(tmp_path):
    token = Issuer().token("vision", aud=["https://kubernetes.default.svc"])
    (tmp_path / "projected").write_text(token)
    with pytest.raises(InvalidInputError, match="lacks the audience heliostat-hub"):
        HubConnection("127.0.0.1:7464").peer()


def test_path_in_the_variable_for_pem_is_explained(monkeypatch):
    monkeypatch.setenv("HELIOSTAT_HUB_CA", "/etc/hub/ca.crt")
    with pytest.raises(InvalidInputError, match="use HELIOSTAT_HUB_CA_FILE"):
        HubConnection("127.0.0.1:7464").peer()


def test_lone_ca_is_not_enough_for_a_clusters_server(tmp_path):
    issue(tmp_path)
    with pytest.raises(InvalidInputError, match="needs all of"):
        SecurityOptions(tls_ca=tmp_path / "ca.crt").security(to_serve=True)


async def test_settings_that_cannot_work_stop_the_hub_with_their_cause(tmp_path):
    def start(host="127.0.0.1", folder=tmp_path, **flags):
        return HubServer(Address(host, 0), HubSecurityOptions(**flags).hub_security(), folder)

    given = issue(tmp_path)
    for settings, message in [
        ({"host": "0.0.0.0", **given}, "the default token is for loopback only"),
        ({"tls_cert": given["tls_cert"]}, "both --tls-cert and --tls-key"),
        ({"plaintext": True, **given}, "--plaintext cannot go with"),
        ({"tls_host": ["hub"], **given}, "--tls-host is for the certificate that the hub makes"),
        ({"tls_host": ["hub:7464"]}, "cannot name 'hub:7464'"),
        ({"readers": tmp_path / "absent"}, "cannot read .*absent"),
    ]:
        with pytest.raises(InvalidInputError, match=message):
            start(**settings)
    with pytest.raises(RefusedError, match="cannot make the hub's certificate in"):
        start(folder=given["tls_key"])
