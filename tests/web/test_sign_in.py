"""Who may read the site, and what each request and answer must carry."""

import asyncio
import base64
import logging
from urllib.parse import parse_qs, urlsplit

import pytest
import trustme

from heliostat.rpc.auth import Security, Tls
from heliostat.rpc.default_token import token_path
from heliostat_server.hub_server import HubSecurity
from heliostat_web.cookie import LIFETIME_S, MAX_TOKEN_CHARS
from heliostat_web.upstream import Target
from tests.cli.processes import server
from tests.hub.rig import READ_TOKEN, TOKEN, report, running_hub, status
from tests.security.calls import code_of_call
from tests.state.stand_in import stand_in_gcs
from tests.support.ports import free_address
from tests.support.waiting import eventually
from tests.web.visitor import REFRESH, bearer, of_hub, sign_in, visiting

VISION, LONGEST, TOO_LONG = "token-of-vision", "l" * MAX_TOKEN_CHARS, "l" * (MAX_TOKEN_CHARS + 1)
SECRET = "the-secret-of-the-proxy"


def readers(*tokens):
    entries = [f"{{name: r{n}, token: {x}, namespaces: [vision]}}" for n, x in enumerate(tokens)]
    return f"readers: [{', '.join(entries)}]"


@pytest.fixture
async def hub(tmp_path):
    (tmp_path / "readers.yaml").write_text(readers(VISION, LONGEST, TOO_LONG))
    tokens = Security(TOKEN, read_token=READ_TOKEN)
    security = HubSecurity(tokens, plaintext=True, readers_file=tmp_path / "readers.yaml")
    async with running_hub(tmp_path / "hub", security) as running:
        await running.report(report("detector", "vision", status=status()))
        await running.report(report("transcriber", "speech", status=status()))
        yield running


@pytest.fixture
async def client(hub, tmp_path):
    """Of a site whose own token is the full one."""
    (tmp_path / "token").write_text(TOKEN)
    async with visiting(of_hub(hub, tmp_path / "token")) as visitor:
        yield visitor


def clusters_on(page):
    assert page.status_code == 200, page.text
    return {name for name in ("detector", "transcriber") if name in page.text}


def asked_to_sign_in(answer):
    assert answer.status_code == 303
    where = urlsplit(answer.headers["location"])
    assert (where.netloc, where.path) == ("", "/sign-in")
    return {name: value for name, (value,) in parse_qs(where.query).items()}


async def test_each_reader_sees_what_their_own_token_may_read(client):
    assert clusters_on(await client.get("/", headers=bearer(VISION))) == {"detector"}
    assert len(clusters_on(await client.get("/", headers=bearer(READ_TOKEN)))) == 2
    assert not client.cookies
    for headers in (REFRESH, bearer("a guess"), {"Authorization": b"Bearer \xe9"}):
        refused = await client.get("/", headers=headers)
        assert (refused.status_code, refused.headers["www-authenticate"]) == (401, "Bearer")
    for path in ("/", "/costs", "/costs.csv", "/no-such-page"):
        assert asked_to_sign_in(await client.get(path)) == {"next": path}
    assert (await client.get("/no-such-page", headers=bearer(VISION))).status_code == 404
    assert (await client.get("/no-such-page", headers=bearer("a guess"))).status_code == 401


async def test_pasted_url_leads_back_to_itself_until_the_reader_signs_out(client):
    pasted = "/costs?namespace=vision&cluster=a%26b%20%C3%A9"
    destination = asked_to_sign_in(await client.get(pasted))["next"]
    for wrong in ("a guess", "", "é"):
        assert (await sign_in(client, wrong, destination)).status_code == 401
    assert not client.cookies
    accepted = await sign_in(client, f" {VISION}\n", destination)
    assert (accepted.status_code, accepted.headers["location"]) == (303, pasted)
    _, *attributes = accepted.headers["set-cookie"].lower().split("; ")
    assert set(attributes) == {"httponly", "samesite=lax", "path=/", f"max-age={LIFETIME_S}"}
    from_a_chat = await client.get("/", headers={"Sec-Fetch-Site": "cross-site"})
    assert clusters_on(from_a_chat) == {"detector"}
    asked_to_sign_in(await client.post("/sign-out"))
    asked_to_sign_in(await client.get("/"))


async def test_browser_signs_in_by_the_form_and_by_the_link(client, page):
    pasted = f"{client.base_url.join('/savings')}?namespace=vision"
    await page.goto(pasted)
    await page.get_by_label("Token").fill(VISION)
    await page.keyboard.press("Enter")
    await page.wait_for_url(pasted)
    assert await page.evaluate("document.cookie") == ""
    await page.get_by_role("button", name="Sign out").click()
    await page.wait_for_url("**/sign-in")
    await page.goto(client.link)
    assert page.url == str(client.base_url.join("/"))
    assert "transcriber" in await page.content()


async def test_sign_in_never_leads_to_another_site(client):
    others = ("https://a.example", "//a.example", "/\\a.example", "/\t/a.example", "a.example", "")
    for destination in others:
        assert (await sign_in(client, VISION, destination)).headers["location"] == "/"


async def test_revoked_token_stops(client, tmp_path):
    await sign_in(client, VISION)
    assert clusters_on(await client.get("/")) == {"detector"}
    (tmp_path / "readers.yaml").write_text(readers(LONGEST))

    async def is_refused():
        return (await client.get("/", headers=REFRESH)).status_code == 401

    await eventually(is_refused, "the hub to read its file again")
    assert "does not accept the token" in (await client.get("/", follow_redirects=True)).text


async def test_token_must_fit_in_a_cookie(client):
    assert len((await sign_in(client, LONGEST)).headers["set-cookie"]) <= 4096
    refused = await sign_in(client, TOO_LONG)
    assert (refused.status_code, "at most 2,800 characters" in refused.text) == (403, True)


async def test_link_signs_in_and_nothing_shows_the_token(client, caplog):
    caplog.set_level(logging.DEBUG, "uvicorn")
    assert asked_to_sign_in(await client.get(client.link + "é")) == {"problem": "link"}
    opened = await client.get(client.link)
    assert (opened.status_code, opened.headers["location"]) == (303, "/")
    assert len(clusters_on(await client.get("/"))) == 2
    (cookie,) = client.cookies.values()
    secret = client.link.partition("=")[2]
    for shown in (cookie, secret):
        assert TOKEN.encode() not in shown.encode() + base64.urlsafe_b64decode(shown + "==")
        assert (await client.get("/", headers=bearer(shown))).status_code == 401
    assert not [x for x in caplog.records if "uvicorn" in x.name and secret in x.getMessage()]


async def test_cookie_outlasts_a_restart_and_is_for_one_site(hub, tmp_path):
    listen = free_address()
    async with visiting(of_hub(hub), listen=listen) as first, visiting(of_hub(hub)) as second:
        await sign_in(first, VISION)
        second.cookies = first.cookies
        await sign_in(second, READ_TOKEN)
        cookies = second.cookies
    assert len(cookies) == 2

    async def page_of(target, **settings):
        async with visiting(target, listen=listen, **settings) as again:
            again.cookies = cookies
            return await again.get("/")

    assert clusters_on(await page_of(of_hub(hub))) == {"detector"}
    asked_to_sign_in(await page_of(of_hub(hub), cookie_key="another key, just as long"))
    async with running_hub(tmp_path / "other") as other:
        # Without `problem`: the other hub was not even offered the token.
        assert asked_to_sign_in(await page_of(of_hub(other))) == {"next": "/"}


async def test_cookie_is_secure_behind_https(client):
    answer = await sign_in(client, VISION, headers={"X-Forwarded-Proto": "https"})
    assert "; Secure" in answer.headers["set-cookie"]


async def test_forms_are_taken_only_from_the_site_itself(client):
    own = str(client.base_url).rstrip("/")
    for headers in (
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
    ):
        assert (await sign_in(client, VISION, headers=headers)).status_code == 403
        assert (await client.post("/sign-out", headers=headers)).status_code == 403
    for headers in ({"Sec-Fetch-Site": "same-origin"}, {"Origin": own}):
        assert (await sign_in(client, VISION, headers=headers)).status_code == 303
    assert (await sign_in(client, "x" * 2**16)).status_code == 413
    assert (await client.post("/sign-in", files={"token": b"a file"})).status_code == 400
    for method, path in (("POST", "/"), ("DELETE", "/sign-in"), ("PUT", "/healthz")):
        assert (await client.request(method, path)).status_code == 405
    assert (await client.head("/")).status_code == 200


async def test_every_answer_has_the_security_headers(client):
    page = await client.get("/", headers=bearer(VISION))
    assert page.headers["content-encoding"] == "gzip"
    others = [await client.get("/"), await client.post("/"), await client.get("/sign-in")]
    for answer in (page, *others):
        policy = answer.headers["content-security-policy"]
        closed = ("default-src", "frame-ancestors", "base-uri")
        assert {*(f"{x} 'none'" for x in closed), "form-action 'self'"} <= set(policy.split("; "))
        assert "unsafe-inline" not in policy
        assert "unsafe-eval" not in policy
        assert answer.headers["x-content-type-options"] == "nosniff"
        assert answer.headers["referrer-policy"] == "same-origin"
        assert answer.headers["cache-control"] == "no-store"


async def test_site_answers_only_to_its_own_names(hub):
    async with visiting(of_hub(hub), allowed_hosts=["Ray.example.com"]) as client:

        async def get(host, path="/sign-in"):
            return await client.get(path, headers={"Host": host})

        for host in ("localhost:1", "127.0.0.1", "[::1]:7470", "[::1]", "ray.example.COM:443"):
            assert (await get(host)).status_code == 200
        for host in ("localhost.example.com", "10.1.2.3", "localhost:x", "a@localhost", ""):
            assert (await get(host)).status_code == 400
        assert "--allow-host other.example" in (await get("other.example:80")).text
        assert (await get("other.example", "/healthz")).text == "ok\n"


async def test_only_a_proxy_with_the_secret_is_believed(hub, client, tmp_path):
    (own := tmp_path / "own").write_text(VISION)
    named = {"X-Forwarded-Email": "ada@example.com"}
    vouched = named | {"X-Heliostat-Proxy-Secret": SECRET}
    asked_to_sign_in(await client.get("/", headers=vouched))
    async with visiting(of_hub(hub, own), proxy_secret=SECRET) as proxy:
        for page in (
            await proxy.get("/", headers=vouched | bearer("the proxy's own id token")),
            await proxy.get("/", auth=("ada@example.com", SECRET)),
        ):
            assert clusters_on(page) == {"detector"}
            assert ("ada@example.com" in page.text, "/sign-out" in page.text) == (True, False)
        for secret in ("", SECRET[:-1]):
            claimed = named | {"X-Heliostat-Proxy-Secret": secret}
            asked_to_sign_in(await proxy.get("/", headers=claimed, auth=("ada", secret)))
        assert len(clusters_on(await proxy.get("/", headers=bearer(READ_TOKEN)))) == 2
        own.write_text("revoked")
        refused = await proxy.get("/", headers=vouched)
        assert (refused.status_code, "refuses the token" in refused.text) == (503, True)


@pytest.mark.slow
async def test_wrong_token_is_refused_where_an_open_gcs_lets_anyone_read(tmp_path):
    get_status = "/heliostat.api.autoscaler.v1.AutoscalerService/GetStatus"

    async def is_open():
        return await asyncio.to_thread(code_of_call, address, get_status) == "OK"

    async with stand_in_gcs() as gcs:
        with server(tmp_path, "run", "--gcs-address", gcs.address) as address:
            await eventually(is_open, "reads to open")
            async with visiting(Target(address)) as client:
                assert (await sign_in(client, "a guess")).status_code == 401
                assert (await client.get("/", headers=bearer("a guess"))).status_code == 401
                asked_to_sign_in(await client.get("/"))
                assert (await sign_in(client, token_path().read_text())).status_code == 303
                assert (await client.get("/")).status_code == 200


@pytest.mark.slow
async def test_server_with_mutual_tls_and_no_token_is_read_only_through_a_proxy(tmp_path):
    authority = trustme.CA()
    leaf = authority.issue_cert("127.0.0.1")
    pems = {"cert": leaf.cert_chain_pems[0], "key": leaf.private_key_pem, "ca": authority.cert_pem}
    for name, pem in pems.items():
        pem.write_to_path(tmp_path / name)
    security = Security(tls=Tls.load(*(tmp_path / name for name in pems)))
    with server(tmp_path, "run", *(f"--tls-{x}={tmp_path / x}" for x in pems)) as address:
        async with visiting(Target(address, security), proxy_secret=SECRET) as client:
            refused = await sign_in(client, "anything")
            assert (refused.status_code, "mutual TLS and no token" in refused.text) == (403, True)
            assert (await client.get("/", headers=bearer("anything"))).status_code == 403
            assert (await client.get("/", auth=("ada", SECRET))).status_code == 200
