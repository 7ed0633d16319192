"""How a hub spends its calls to the API server, and for how long it trusts their answers."""

import asyncio
import time
from types import SimpleNamespace

import pytest
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from lightkube.models.authentication_v1 import TokenReviewStatus, UserInfo

from heliostat.errors import HeliostatError, UnauthenticatedError
from heliostat.rpc.auth import Security
from heliostat_telemetry.hub import service_accounts, trusted_tokens
from heliostat_telemetry.hub.access import REPORT, HubAccess
from heliostat_telemetry.hub.grant import current_grant
from heliostat_telemetry.hub.service_accounts import (
    FAILURE_PAUSE_S,
    MAX_QUEUE_LENGTH,
    MAX_QUEUE_REVIEWS_AT_ONCE,
    REFUSED_S,
    REVIEW_AGAIN_S,
    TRUSTED_S,
    WAIT_S,
    ServiceAccounts,
)
from heliostat_telemetry.hub.signing_keys import FETCH_INTERVAL_S
from heliostat_telemetry.hub.token_review import TokenReviewer
from tests.security.signed_tokens import Issuer, encoded

pytestmark = pytest.mark.virtual_time

REFUSED, UNAVAILABLE = "UnauthenticatedError", "UnavailableError"


@pytest.fixture
def issuer():
    return Issuer()


@pytest.fixture
async def access(issuer, tmp_path):
    accounts = ServiceAccounts(issuer, tmp_path)
    yield HubAccess(Security("full"), service_accounts=accounts)
    await accounts.close()


async def report(access, token):
    """The namespace that the token may write, or the name of the error."""
    try:
        await access.check(REPORT, f"Bearer {token}")
    except HeliostatError as error:
        return type(error).__name__
    (namespace,) = current_grant.get().writes
    return namespace


async def reports(access, tokens):
    return await asyncio.gather(*(report(access, each) for each in tokens))


async def test_calls_share_a_review_and_it_is_repeated_only_after_a_while(issuer, access):
    token = issuer.token("vision")
    assert await reports(access, [token] * 50) == ["vision"] * 50
    await asyncio.sleep(REVIEW_AGAIN_S - 1)
    assert (await report(access, token), len(issuer.reviewed)) == ("vision", 1)
    for _ in range(60):
        await asyncio.sleep(REVIEW_AGAIN_S / 6 + 0.1)
        assert await report(access, token) == "vision"
    assert len(issuer.reviewed) == 11


async def test_token_outlasts_its_account_for_a_bounded_while(issuer, access):
    token = issuer.token("vision")
    assert await report(access, token) == "vision"
    del issuer.valid[token]
    for _ in range(9):
        await asyncio.sleep(TRUSTED_S / 10)
        assert await report(access, token) == "vision"
    assert len(issuer.reviewed) > 1
    await asyncio.sleep(TRUSTED_S / 10)
    assert await report(access, token) == REFUSED


async def test_goodbye_is_accepted_from_a_cluster_that_reports_rarely(issuer, tmp_path):
    accounts = ServiceAccounts(issuer, tmp_path, report_interval_s=1800)
    access, token = HubAccess(Security("full"), service_accounts=accounts), issuer.token("vision")
    assert await report(access, token) == "vision"
    del issuer.valid[token]
    await asyncio.sleep(1800 + 60)
    assert await report(access, token) == "vision"
    await accounts.close()


async def after_a_start(issuer, folder, token, report_interval_s=0):
    accounts = ServiceAccounts(issuer, folder, report_interval_s)
    try:
        return await report(HubAccess(Security("full"), service_accounts=accounts), token)
    finally:
        await accounts.close()


@pytest.mark.parametrize(("before_s", "after_s"), [(0, 0), (0, 1800), (1800, 0)])
async def test_restarts_neither_end_trust_nor_extend_it(issuer, tmp_path, before_s, after_s):
    token = issuer.token("vision")
    assert await after_a_start(issuer, tmp_path, token, before_s) == "vision"
    del issuer.valid[token]
    for _ in range(3):
        await asyncio.sleep(TRUSTED_S * 0.3)
        assert await after_a_start(issuer, tmp_path, token, after_s) == "vision"
    await asyncio.sleep(TRUSTED_S * 0.11)
    assert await after_a_start(issuer, tmp_path, token, after_s) == REFUSED


async def test_only_a_hash_of_the_token_is_stored(issuer, tmp_path):
    token = issuer.token("vision")
    await after_a_start(issuer, tmp_path, token)
    stored = b"".join(each.read_bytes() for each in tmp_path.iterdir())
    assert b"vision" in stored
    assert not [part for part in token.split(".") if part.encode() in stored]


async def test_stored_trust_ends_when_the_clock_is_set_back(issuer, tmp_path, monkeypatch):
    token = issuer.token("vision")
    await after_a_start(issuer, tmp_path, token)
    del issuer.valid[token]
    monkeypatch.setattr(trusted_tokens, "time", SimpleNamespace(time=lambda: time.time() - 3600))
    assert await after_a_start(issuer, tmp_path, token) == REFUSED


async def test_damaged_file_of_trusted_tokens_only_costs_new_reviews(issuer, tmp_path):
    (tmp_path / trusted_tokens.FILE_NAME).write_bytes(b"not a database" * 100)
    assert await after_a_start(issuer, tmp_path, issuer.token("vision")) == "vision"


async def test_trusted_token_is_refused_once_it_has_expired(issuer, access):
    token = issuer.token("vision", exp=time.time() + 10)
    assert await report(access, token) == "vision"
    await asyncio.sleep(71)
    assert await report(access, token) == REFUSED


async def test_api_server_that_is_down_is_unavailable_and_known_senders_go_on(issuer, access):
    known, new = issuer.token("vision"), issuer.token("speech")
    assert await report(access, known) == "vision"
    issuer.is_down = True
    await asyncio.sleep(REVIEW_AGAIN_S)
    assert await reports(access, [known, new]) == ["vision", UNAVAILABLE]
    assert access.warnings() == ["the Kubernetes API is down"]
    await asyncio.sleep(TRUSTED_S)
    assert await report(access, known) == UNAVAILABLE
    issuer.is_down = False
    assert await reports(access, [known, new]) == ["vision", "speech"]
    assert access.warnings() == []


async def test_slow_review_goes_on_after_its_caller_has_left_and_delays_no_known_sender(
    issuer, access
):
    known, new = issuer.token("vision"), issuer.token("vision")
    assert await report(access, known) == "vision"
    await asyncio.sleep(REVIEW_AGAIN_S)
    issuer.review_s = 1.5 * WAIT_S
    assert await reports(access, [known, new]) == ["vision", UNAVAILABLE]
    assert await report(access, new) == "vision"
    assert issuer.reviewed.count(new) == 1


async def test_what_cannot_be_a_senders_token_never_reaches_the_api_server(issuer, access):
    good = issuer.token("vision")
    head, _, signature = good.split(".")
    tokens = [
        "a-readers-token-with-a-typo",
        "a.b.c",
        "é.é.é",
        good + "!",
        f"{head}.{encoded(b'[' * 5000)}.{signature}",
        f"{head}.{encoded(bytes([255]))}.{signature}",
        f"{head}.{issuer.token('speech').split('.')[1]}.{signature}",
        good.rpartition(".")[0] + ".",
        issuer.token("vision", sub="alice"),
        issuer.token("vision", sub="system:serviceaccount::ray"),
        issuer.token("vision", aud="https://kubernetes.default.svc"),
        issuer.token("vision", aud=7),
        issuer.token("vision", exp=time.time() - 61),
        Issuer().token("vision"),
    ]
    assert await reports(access, tokens) == [REFUSED] * len(tokens)
    assert issuer.reviewed == []


@pytest.mark.parametrize(
    "make_key",
    [
        lambda: rsa.generate_private_key(65537, 2048),
        lambda: ec.generate_private_key(ec.SECP384R1()),
        lambda: ec.generate_private_key(ec.SECP521R1()),
    ],
    ids=["RS256", "ES384", "ES512"],
)
async def test_each_kind_of_signing_key_tells_real_tokens_from_forged(make_key, issuer, access):
    issuer.key = make_key()
    real, forged = issuer.token("vision"), Issuer(make_key()).token("vision")
    assert await reports(access, [real, forged]) == ["vision", REFUSED]
    assert issuer.reviewed == [real]


async def test_refusal_is_remembered_briefly(issuer, access):
    token = issuer.token("vision")
    grant = issuer.valid.pop(token)
    assert [await report(access, token) for _ in range(20)] == [REFUSED] * 20
    assert len(issuer.reviewed) == 1
    issuer.valid[token] = grant
    await asyncio.sleep(REFUSED_S)
    assert await report(access, token) == "vision"


@pytest.mark.parametrize("source", ["an unknown key", "deleted pods of another namespace"])
async def test_flood_of_bad_tokens_is_paced_and_keeps_no_new_sender_out(source, issuer, access):
    maker = Issuer(key_id="other") if source == "an unknown key" else issuer
    namespace = "vision" if source == "an unknown key" else "speech"
    bad = [maker.token(namespace) for _ in range(MAX_QUEUE_LENGTH + 200)]
    issuer.valid.clear()
    flood = asyncio.create_task(reports(access, bad))
    await asyncio.sleep(1)
    good = [issuer.token("vision") for _ in range(100)]
    assert await reports(access, good) == ["vision"] * 100
    assert set(await flood) == {REFUSED, UNAVAILABLE}
    most = MAX_QUEUE_REVIEWS_AT_ONCE * (WAIT_S / FAILURE_PAUSE_S + 2)
    assert len(issuer.reviewed) - len(good) <= most
    assert issuer.key_fetches == 1


async def test_senders_get_in_without_published_keys_and_after_a_new_key(issuer, access):
    issuer.publishes_keys = False
    assert await report(access, issuer.token("vision")) == "vision"
    issuer.publishes_keys = True
    issuer.key, issuer.key_id = Issuer().key, "key-2"
    assert await report(access, issuer.token("vision")) == "vision"
    await asyncio.sleep(FETCH_INTERVAL_S)
    forged = Issuer(key_id="key-2").token("vision")
    assert (await report(access, forged), forged in issuer.reviewed) == (REFUSED, False)


async def test_namespace_with_too_many_tokens_pushes_out_only_its_own(issuer, access, monkeypatch):
    monkeypatch.setattr(service_accounts, "MAX_TRUSTED_TOKENS", 10)
    await reports(access, [issuer.token(f"long-gone-{n}") for n in range(10)])
    await asyncio.sleep(TRUSTED_S)
    quiet = [issuer.token("vision") for _ in range(3)]
    many = [issuer.token("speech") for _ in range(30)]
    for token in (*quiet, *many):
        await report(access, token)
    issuer.is_down = True
    assert await reports(access, quiet) == ["vision"] * 3
    assert (await reports(access, many)).count("speech") == 7


@pytest.mark.parametrize(
    ("audiences", "user", "cause"),
    [
        (None, "system:serviceaccount:vision:ray", "does not confirm the audience"),
        (["api"], "system:serviceaccount:vision:ray", "does not confirm the audience"),
        (["heliostat-hub"], "oidc:system:serviceaccount:vision:ray", "no service account's"),
    ],
)
async def test_review_must_name_our_audience_and_a_service_account(audiences, user, cause):
    async def create(_):
        status = TokenReviewStatus(
            authenticated=True, audiences=audiences, user=UserInfo(username=user)
        )
        return SimpleNamespace(status=status)

    with pytest.raises(UnauthenticatedError, match=cause):
        await TokenReviewer(SimpleNamespace(create=create)).review("token")
