"""Google's real client against the stand-in."""

import sys
import threading

import pytest
from google.auth.credentials import AnonymousCredentials
from google.auth.exceptions import DefaultCredentialsError

from heliostat import errors
from heliostat.rpc.address import Address
from heliostat_instances.providers.vertex.api import clients
from heliostat_instances.providers.vertex.api import gateway as gateway_module
from heliostat_instances.providers.vertex.api.gateway import Gateway
from tests.support.relay import Relay
from tests.vertex.standin import CREATE, GET, LOCATION, NUMBER, PARENT, PROJECT, QUOTA, UPDATE, Code

NAME = f"{PARENT}/persistentResources/demo"
POOLS = {"resource_pools": [{"id": "a", "replica_count": "2"}]}
REQUEST = {"parent": PARENT, "persistent_resource": POOLS, "persistent_resource_id": "demo"}


@pytest.fixture
async def gateway(vertex):
    made = Gateway(LOCATION)
    yield made
    await made.close()


async def test_an_operation_is_followed_by_its_name(vertex, gateway):
    vertex.hold = True
    operation = await gateway.create(REQUEST)
    vertex.report("Starting nodes")
    assert await gateway.poll(operation) == (False, "Starting nodes", None)
    vertex.finish()
    assert (await gateway.poll(operation)).done
    assert (await gateway.get(NAME))["resource_pools"] == POOLS["resource_pools"]


async def test_a_failed_operation_keeps_its_code_and_words(vertex, gateway):
    vertex.hold = True
    operation = await gateway.create(REQUEST)
    vertex.fail(Code.RESOURCE_EXHAUSTED, QUOTA)
    status = await gateway.poll(operation)
    assert (status.done, type(status.error)) == (True, errors.LimitExceededError)
    assert QUOTA in str(status.error)


@pytest.mark.parametrize(
    ("code", "kind"),
    [
        ("NOT_FOUND", errors.NotFoundError),
        ("ALREADY_EXISTS", errors.AlreadyExistsError),
        ("RESOURCE_EXHAUSTED", errors.LimitExceededError),
        ("INVALID_ARGUMENT", errors.InvalidInputError),
        ("OUT_OF_RANGE", errors.InvalidInputError),
        ("PERMISSION_DENIED", errors.PermissionDeniedError),
        ("UNAUTHENTICATED", errors.UnauthenticatedError),
        ("FAILED_PRECONDITION", errors.RefusedError),
        ("ABORTED", errors.RefusedError),
        ("UNIMPLEMENTED", errors.UnsupportedError),
        ("DEADLINE_EXCEEDED", errors.TimedOutError),
        ("UNAVAILABLE", errors.UnavailableError),
        ("INTERNAL", errors.UnavailableError),
        ("UNKNOWN", errors.UnavailableError),
        ("CANCELLED", errors.UnavailableError),
        ("DATA_LOSS", errors.UnavailableError),
    ],
)
async def test_a_write_is_sent_once_and_its_error_keeps_its_meaning(vertex, gateway, code, kind):
    vertex.refuse(Code[code], "its own words")
    with pytest.raises(kind, match="its own words") as caught:
        await gateway.create(REQUEST)
    assert (type(caught.value), len(vertex.sent(CREATE))) == (kind, 1)


async def test_a_token_that_cannot_be_renewed_is_no_outage(vertex, gateway):
    vertex.refuse(Code.UNAVAILABLE, "Getting metadata from plugin failed with error: invalid_grant")
    with pytest.raises(errors.UnauthenticatedError, match="gcloud auth"):
        await gateway.create(REQUEST)


async def test_a_read_outlasts_a_blip_but_not_an_outage(vertex, gateway):
    vertex.store({"name": "demo"})
    vertex.lose_request([GET])
    assert (await gateway.get(NAME))["name"] == NAME
    vertex.outage = True
    with pytest.raises(errors.UnavailableError, match="the service is down"):
        await gateway.get(NAME)


async def test_a_call_that_hangs_times_out(vertex, gateway, monkeypatch):
    monkeypatch.setattr(gateway_module, "CALL_TIMEOUT_S", 0.1)
    released = threading.Event()
    vertex.on_counts = lambda name, counts: released.wait(30)
    with pytest.raises(errors.TimedOutError):
        await gateway.create(REQUEST)
    released.set()


async def test_a_resource_from_a_newer_api_can_be_read_and_sent_back(vertex, gateway):
    stored = vertex.store({"name": "demo", **POOLS})
    stored.resource_pools[0].machine_spec.accelerator_type = 99
    stored.MergeFromString(b"\xf8\x3e\x01")  # Field 1007.
    stored.error.details.add(type_url="type.googleapis.com/not.Known", value=b"\x08\x01")
    resource = await gateway.get(NAME)
    await gateway.update(
        {
            "persistent_resource": {**resource, "added_later": True},
            "update_mask": "resourcePools.replicaCount",
        }
    )
    [sent] = vertex.sent(UPDATE)
    assert sent.persistent_resource.resource_pools == stored.resource_pools


async def test_a_create_never_drops_what_the_client_does_not_know(vertex, gateway):
    pool = {"machine_spec": {"accelerator_type": "NVIDIA_NEXT"}}
    with pytest.raises(errors.InvalidInputError, match="upgrade"):
        await gateway.create({**REQUEST, "persistent_resource": {"resource_pools": [pool]}})
    assert not vertex.requests


async def test_a_project_number_is_looked_up_once(vertex, gateway):
    assert [await gateway.project_number(each) for each in (PROJECT, PROJECT, "42")] == [
        NUMBER,
        NUMBER,
        "42",
    ]
    assert len(vertex.requests) == 1


@pytest.mark.parametrize("location", ["", "us-central1-a", "US-central1", "a.b/c", "us-central1\n"])
def test_only_a_region_can_become_part_of_the_host_name(location):
    with pytest.raises(errors.InvalidInputError, match="region"):
        Gateway(location)


def test_the_endpoint_is_the_regions_own():
    assert str(Gateway("europe-west4").address) == "europe-west4-aiplatform.googleapis.com:443"


async def test_missing_credentials_are_reported_with_the_cure(vertex, gateway, monkeypatch):
    def none_found(**options):
        raise DefaultCredentialsError("none found")

    monkeypatch.setattr("google.auth.default", none_found)
    monkeypatch.setattr("heliostat.rpc.address.Address.is_loopback", False)
    with pytest.raises(errors.UnauthenticatedError, match="application-default login"):
        await gateway.get(NAME)


async def test_credentials_are_never_sent_in_the_clear(vertex, gateway, monkeypatch):
    monkeypatch.setattr("google.auth.default", lambda **options: (AnonymousCredentials(), None))
    monkeypatch.setattr("heliostat.rpc.address.Address.is_loopback", False)
    with pytest.raises(errors.UnavailableError, match=r"(?i)handshake|ssl|tls"):
        await gateway.create(REQUEST)
    assert not vertex.requests


async def test_connection_that_dies_with_no_reset_is_replaced(vertex, monkeypatch):
    monkeypatch.setattr(clients, "KEEPALIVE", [(name, 1000) for name, _ in clients.KEEPALIVE])
    async with Relay(*Address.parse(vertex.address)) as relay:
        monkeypatch.setenv("HELIOSTAT_VERTEX_ENDPOINT", f"127.0.0.1:{relay.port}")
        gateway = Gateway(LOCATION)
        try:
            await gateway.create(REQUEST)
            relay.forget_connections()
            assert (await gateway.get(NAME))["resource_pools"] == POOLS["resource_pools"]
        finally:
            await gateway.close()


async def test_without_the_extra_the_error_names_it(gateway, monkeypatch):
    monkeypatch.delitem(
        sys.modules, "heliostat_instances.providers.vertex.api.clients", raising=False
    )
    monkeypatch.setitem(sys.modules, "google.cloud", None)
    with pytest.raises(errors.UnsupportedError, match=r"heliostat\[vertex\]"):
        await gateway.get(NAME)
