"""Service account tokens at a hub, checked by a real API server."""

import asyncio
import base64
import contextlib
import json
import time

import pytest
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from heliostat.api.hub.v1.hub_pb2 import CLUSTER_CONDITION_ENDED
from heliostat.errors import PermissionDeniedError, UnauthenticatedError, UnavailableError
from heliostat.kubernetes.client import connect
from heliostat.kubernetes.service_account import ServiceAccountToken
from heliostat.rpc.hub_connection import HubConnection
from heliostat_cli.hub_security_options import HubSecurityOptions
from heliostat_telemetry.hub import service_accounts
from heliostat_telemetry.hub.signing_keys import SigningKeys
from heliostat_telemetry.hub.token_review import TokenReviewer
from tests.hub import rig
from tests.kubernetes.api_server import core_path
from tests.security.signed_tokens import Issuer
from tests.support.waiting import eventually

RBAC = "/apis/rbac.authorization.k8s.io/v1"


def sidecar_token(api_server, namespace, name="ray", audiences=("heliostat-hub",)):
    """As a kubelet asks for it: bound to a pod, which has the name of its account."""
    named = {"metadata": {"name": name}}
    spec = {"serviceAccountName": name, "containers": [{"name": "ray", "image": "ray"}]}
    api_server.ensure(core_path(namespace, "serviceaccounts"), named)
    api_server.ensure(core_path(namespace, "pods"), {**named, "spec": spec})
    pod = {"apiVersion": "v1", "kind": "Pod", "name": name}
    request = {"spec": {"audiences": audiences, "expirationSeconds": 600, "boundObjectRef": pod}}
    path = core_path(namespace, "serviceaccounts", name, "token")
    return api_server.request("POST", path, request)["status"]["token"]


def signed_again(api_server, token, **changes):
    """With the API server's own key, since it issues no token that lasts under ten minutes."""
    key = load_pem_private_key(api_server.ca_file.with_name("accounts.key").read_bytes(), None)
    claims = json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))
    return Issuer(key, ServiceAccountToken.parse(token).key_id).token("", **claims | changes)


def allow_reviews(api_server, namespace):
    rule = {"apiGroups": ["authentication.k8s.io"], "resources": ["tokenreviews"]}
    named = {"metadata": {"name": namespace}}
    binding = {
        "subjects": [{"kind": "ServiceAccount", "name": "hub", "namespace": namespace}],
        "roleRef": {"kind": "ClusterRole", "name": namespace},
    }
    api_server.ensure(f"{RBAC}/clusterroles", {**named, "rules": [{**rule, "verbs": ["create"]}]})
    api_server.ensure(f"{RBAC}/clusterrolebindings", {**named, **binding})


@pytest.fixture
def hub_namespace(api_server, tmp_path, monkeypatch):
    """Makes this process look like the hub's pod, whose account has no rights yet."""
    namespace = api_server.new_namespace()
    api_server.ensure(core_path(namespace, "serviceaccounts"), {"metadata": {"name": "hub"}})
    token = api_server.token(namespace, "hub")
    env = api_server.in_cluster_env(tmp_path / "account", namespace, token)
    for name, value in {**env, "HELIOSTAT_TOKEN": rig.TOKEN}.items():
        monkeypatch.setenv(name, value)
    return namespace


@pytest.fixture
async def reviewer(api_server, hub_namespace):
    allow_reviews(api_server, hub_namespace)
    token = sidecar_token(api_server, hub_namespace)
    async with connect() as client:
        reviewer = TokenReviewer(client)

        async def has_its_rights():
            with contextlib.suppress(UnavailableError):
                return await reviewer.review(token)

        await eventually(has_its_rights, "the role to take effect")
        yield reviewer


@pytest.fixture
async def hub(tmp_path, hub_namespace):
    async with rig.running_hub(tmp_path / "state", HubSecurityOptions().hub_security()) as client:
        yield client


async def send(hub, token, report):
    async with hub.as_caller(token) as sender:
        return await sender.report(report)


async def test_token_writes_only_for_its_own_namespace_and_reads_nothing(api_server, reviewer, hub):
    own, other = api_server.new_namespace(), api_server.new_namespace()
    token, theirs = sidecar_token(api_server, own), rig.info("theirs", other)
    step = rig.step(rig.hour(), 7)
    await send(hub, sidecar_token(api_server, other), rig.report(theirs, cost_steps=[step]))
    before = await hub.cluster("theirs")

    async with hub.as_caller(token) as sender:
        await sender.report(rig.report("ours", own))
        for namespace in (other, ""):
            with pytest.raises(PermissionDeniedError, match=f"system:serviceaccount:{own}:ray"):
                await sender.report(rig.report("theirs", namespace))
        same_uid = rig.info("theirs", own, uid=theirs.uid)
        step = rig.step(rig.hour(), 1)
        await sender.report(rig.report(same_uid, cost_steps=[step], goodbye=True))
        for query in (sender.clusters, sender.cost, sender.events, sender.savings, sender.models):
            with pytest.raises(PermissionDeniedError, match="may only report"):
                await query(namespace=own)

    after = await hub.cluster("theirs", namespace=other)
    assert (after, after.cluster.total_cost) == (before, 7)
    listed = (await hub.clusters(namespace=own, include_ended=True)).clusters
    assert {each.info.name for each in listed} == {"ours", "theirs"}


async def test_other_tokens_are_refused_by_the_hub_and_by_the_review_alone(
    api_server, namespace, reviewer, hub
):
    good, now = sidecar_token(api_server, namespace), int(time.time())
    await send(hub, signed_again(api_server, good), rig.report("train", namespace))
    expired = signed_again(api_server, good, iat=now - 700, nbf=now - 700, exp=now - 100)
    for token, cause in [
        (api_server.token(namespace, "ray"), "lacks the audience heliostat-hub"),
        (sidecar_token(api_server, namespace, audiences=["vault"]), "lacks the audience"),
        (expired, "has expired"),
        (api_server.admin_token, "the token is wrong"),
        (Issuer(key_id="another cluster's").token(namespace), "Kubernetes refuses"),
    ]:
        with pytest.raises(UnauthenticatedError, match=cause):
            await send(hub, token, rig.report("train", namespace))
        with pytest.raises(UnauthenticatedError):
            await reviewer.review(token)


async def test_published_keys_tell_a_real_token_from_a_forged_one(api_server, namespace, reviewer):
    real = ServiceAccountToken.parse(sidecar_token(api_server, namespace))
    forged = ServiceAccountToken.parse(Issuer(key_id=real.key_id).token(namespace))
    keys = SigningKeys(reviewer.signing_keys)
    assert [await keys.is_genuine(each) for each in (real, forged)] == [True, False]


async def test_goodbye_is_accepted_after_the_pod_or_its_account_is_deleted(
    api_server, namespace, reviewer, hub, tmp_path, monkeypatch
):
    monkeypatch.setattr(service_accounts, "REVIEW_AGAIN_S", 0)
    async with contextlib.AsyncExitStack() as stack:
        senders, tokens = {}, []
        for kind in ("pods", "serviceaccounts"):
            tokens.append(sidecar_token(api_server, namespace, kind))
            (file := tmp_path / kind).write_text(tokens[-1])
            peer = HubConnection(hub.address, file, hub.host.ca_file).peer()
            senders[kind] = rig.HubClient(await stack.enter_async_context(peer))
            await senders[kind].report(rig.report(kind, namespace))
            # The kubelet replaces the token just before the end, so the hub has not seen it.
            file.write_text(sidecar_token(api_server, namespace, kind))
            assert file.read_text() != tokens[-1]
            api_server.request("DELETE", core_path(namespace, kind, kind))

        async def are_all_refused():
            reviews = await asyncio.gather(*map(reviewer.review, tokens), return_exceptions=True)
            return all(isinstance(each, UnauthenticatedError) for each in reviews)

        # The API server remembers a success for ten seconds.
        await eventually(are_all_refused, "Kubernetes to disown the tokens")
        for kind, sender in senders.items():
            await sender.report(rig.report(kind, namespace))
            await sender.report(rig.report(kind, namespace, goodbye=True))
            assert (await hub.cluster(kind)).cluster.condition == CLUSTER_CONDITION_ENDED


async def test_goodbye_is_accepted_from_a_pod_that_is_deleted_while_the_hub_restarts(
    api_server, namespace, reviewer, tmp_path
):
    known, unseen = (sidecar_token(api_server, namespace, name) for name in ("known", "unseen"))
    security = HubSecurityOptions().hub_security()
    async with rig.running_hub(tmp_path / "state", security) as hub:
        await send(hub, known, rig.report("train", namespace))
    for pod in ("known", "unseen"):
        api_server.request("DELETE", core_path(namespace, "pods", pod))

    async def is_refused():
        (review,) = await asyncio.gather(reviewer.review(known), return_exceptions=True)
        return isinstance(review, UnauthenticatedError)

    await eventually(is_refused, "Kubernetes to disown the token")
    last = rig.report("train", namespace, cost_steps=[rig.step(rig.hour(), 7)], goodbye=True)
    async with rig.running_hub(tmp_path / "state", security) as hub:
        with pytest.raises(UnauthenticatedError, match="Kubernetes refuses"):
            await send(hub, unseen, last)
        with pytest.raises(PermissionDeniedError):
            await send(hub, known, rig.report("train", "another"))
        await send(hub, known, last)
        found = (await hub.cluster("train")).cluster
        assert (found.condition, found.total_cost) == (CLUSTER_CONDITION_ENDED, 7)


async def test_hub_that_cannot_review_is_unavailable_and_says_why(
    api_server, namespace, hub_namespace, hub
):
    known, new = (sidecar_token(api_server, namespace, name) for name in ("known", "new"))
    report = rig.report("train", namespace)
    with pytest.raises(UnavailableError, match=r"tokenreviews.* is forbidden"):
        await send(hub, known, report)
    assert "cannot be checked" in (await hub.clusters()).warnings[0]
    allow_reviews(api_server, hub_namespace)

    async def is_accepted(token=known):
        with contextlib.suppress(UnavailableError):
            return await send(hub, token, report)

    await eventually(is_accepted, "the role to take effect")
    api_server.stop()
    try:
        with pytest.raises(UnavailableError, match="the Kubernetes API is down"):
            await send(hub, new, report)
        await send(hub, known, report)
    finally:
        await asyncio.to_thread(api_server.start)
    await eventually(lambda: is_accepted(new), "reviews to work again")
    assert not (await hub.clusters()).warnings
