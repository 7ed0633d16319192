"""`heliostat ui`: its flags, what it prints, and how it finds its server."""

import contextlib
import os
import pty
import re
import socket
import subprocess

import httpx2
import pytest
from typer.testing import CliRunner

from heliostat.errors import InvalidInputError, RefusedError
from heliostat.rpc.auth import Security
from heliostat.rpc.default_token import make_token
from heliostat_cli.commands.ui.command import UiOptions
from heliostat_cli.commands.ui.process import target_of
from heliostat_cli.main import app
from heliostat_server.hub_server import HubSecurity
from heliostat_web.server import serving
from heliostat_web.settings import SiteSettings
from heliostat_web.upstream import Target
from tests.cli.processes import COMMAND, environment, server
from tests.hub.rig import report, running_hub, status
from tests.support.ports import free_address
from tests.support.waiting import eventually, wait_until
from tests.web.visitor import REFRESH, bearer, sign_in, visiting


@pytest.fixture(autouse=True)
def _own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "home"))


async def until_status(client, code, path="/"):
    async def page():
        answer = await client.get(path, headers=REFRESH)
        return answer if answer.status_code == code else None

    return await eventually(page, f"the status {code} for {path}")


@pytest.mark.slow
def test_link_printed_before_any_server_has_run_works_once_one_does(tmp_path, monkeypatch):
    (folder := tmp_path / "ui").mkdir()
    address = free_address()
    with server(folder, "ui", "--address", address), httpx2.Client(trust_env=False) as client:
        (link,) = re.findall(r"http://\S+link=\S+", (folder / "output").read_text())
        down = client.get(link, follow_redirects=True)
        assert (down.status_code, down.url.query) == (503, b"")
        assert f"{address}: connection refused" in down.text
        monkeypatch.setattr("tests.cli.processes.free_address", lambda: address)
        with server(tmp_path, "run"):
            wait_until(lambda: client.get(down.url).status_code == 200, "the page")
        assert client.get(down.url).status_code == 503
    assert (folder / "output").read_text().count(link.partition("=")[2]) == 1


@pytest.mark.slow
def test_terminal_gets_the_link_and_one_warning_that_nothing_answers(tmp_path):
    address, errors = free_address(), tmp_path / "errors"
    command = [*COMMAND, "ui", "--address", address, "--listen", free_address()]
    screen, terminal = pty.openpty()
    with (
        errors.open("wb") as stderr,
        subprocess.Popen(command, stdout=terminal, stderr=stderr, env=environment()) as process,
    ):
        try:
            wait_until(lambda: "Warning" in errors.read_text(), "the warning")
            shown = os.read(screen, 4096).decode()
            (url,) = re.findall(r"http://[\d.:]+", shown)
            assert httpx2.get(f"{url}/healthz", trust_env=False).status_code == 200
        finally:
            process.terminate()
            os.close(screen)
            os.close(terminal)
    assert (process.returncode, shown.startswith("Open this link")) == (0, True)
    (warning,) = errors.read_text().splitlines()
    assert f"{address}: connection refused" in warning


@pytest.mark.slow
def test_no_link_is_printed_in_a_pod(tmp_path):
    in_a_pod = {"KUBERNETES_SERVICE_HOST": "127.0.0.1"}
    with server(tmp_path, "ui", "--hub", free_address(), env=in_a_pod) as address:
        assert httpx2.get(f"http://{address}/healthz", trust_env=False).status_code == 200
    output = (tmp_path / "output").read_text()
    assert (f"Open http://{address} and sign in" in output, "link" in output) == (True, False)


@pytest.mark.parametrize("named_by", ["nothing", "--address", "--hub", "HELIOSTAT_HUB"])
async def test_hub_is_found_when_it_starts_and_again_with_a_new_ca(named_by, tmp_path, monkeypatch):
    address = free_address()
    local = address if named_by == "nothing" else free_address()
    monkeypatch.setattr("heliostat_cli.hub_choice.DEFAULT_HUB_ADDRESS", local)
    monkeypatch.setenv("HELIOSTAT_LISTEN", free_address())
    if named_by == "HELIOSTAT_HUB":
        monkeypatch.setenv(named_by, address)
    flags = {named_by[2:]: address} if named_by.startswith("--") else {}
    async with visiting(target_of(UiOptions(**flags))) as client:
        unchecked = await sign_in(client, "any token")
        assert (unchecked.status_code, address in unchecked.text) == (503, True)
        await client.get(client.link)
        for name in ("first-cluster", "second-cluster"):
            assert address in (await until_status(client, 503)).text
            security = HubSecurity(Security(make_token(), is_default=True))
            async with running_hub(tmp_path / name, security, listen=address) as hub:
                await hub.report(report(name, status=status()))
                assert name in (await until_status(client, 200)).text


@pytest.mark.slow
async def test_services_that_run_apart(tmp_path, monkeypatch):
    absent = [f"--{name}-address={free_address()}" for name in ("state", "instances")]
    with contextlib.ExitStack() as running:
        telemetry = running.enter_context(server(tmp_path, "serve", "telemetry", absent[0]))
        flags = (*absent, f"--telemetry-address={telemetry}")
        autoscaler = running.enter_context(server(tmp_path, "serve", "autoscaler", *flags))
        token = bearer(make_token())
        for address, words in ((autoscaler, "HELIOSTAT_TELEMETRY_ADDRESS"), (telemetry, "neither")):
            async with visiting(Target(address)) as client:
                page = await client.get("/", headers=token)
                assert (page.status_code, words in page.text) == (503, True)
        monkeypatch.setenv("HELIOSTAT_TELEMETRY_ADDRESS", telemetry)
        async with visiting(target_of(UiOptions(address=autoscaler))) as client:
            for path in ("/", "/costs"):
                assert (await client.get(path, headers=token)).status_code == 200


async def test_taken_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        listen = f"127.0.0.1:{taken.getsockname()[1]}"
        with pytest.raises(
            RefusedError, match=f"cannot listen on {listen}: Address already in.*--listen"
        ):
            async with serving(Target(free_address()), SiteSettings(listen)):
                pass


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--listen 7470", "--listen: '7470' is not an address"),
        ("--listen 0.0.0.0:7470", "needs --plaintext"),
        ("--allow-host https://a.example", "--allow-host takes a name"),
        ("--allow-host a.example:443", "--allow-host takes a name"),
        ("--proxy-secret-file short", "--proxy-secret-file must hold at least 16"),
        ("--cookie-key-file short", "--cookie-key-file must hold at least 16"),
        ("--cookie-key-file missing", "missing: No such file"),
        ("--hub a.invalid:1 --proxy-secret-file long", "needs a token for the site"),
        ("--hub a.invalid:1 --address b.invalid:1", "give one of them"),
        ("--hub a.invalid:1 --hub-ca short", "is not a PEM certificate"),
    ],
)
def test_bad_flag_is_named(flags, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short").write_text("secret")
    (tmp_path / "long").write_text("secret" * 5)
    error = CliRunner().invoke(app, ["ui", *flags.split()]).exception
    assert isinstance(error, InvalidInputError)
    assert words in str(error)
