"""Whatever a request holds, the answer is a result or a refusal, and the loop goes on."""

import math
import random

import pytest

from heliostat_instances.providers.process.local_cluster.backend import ProcessBackend
from heliostat_instances.providers.vertex.clusters.backend import VertexBackend
from tests.input.messages import SOUND, change, numbers, sound_requests
from tests.input.seeded import EFFORT
from tests.input.server import METHODS
from tests.vertex.conftest import _no_credentials, vertex  # noqa: F401

pytestmark = pytest.mark.usefixtures("vertex", "_no_cluster_starts")

FAILURES = {"INTERNAL", "UNKNOWN", "UNIMPLEMENTED", "DEADLINE_EXCEEDED"}
SERVICES = sorted({name.partition(".")[0] for name in METHODS})


@pytest.fixture
def _no_cluster_starts(monkeypatch):
    for backend in (ProcessBackend, VertexBackend):
        monkeypatch.delattr(backend, "start")


async def current(server, name):
    """The sound requests, with the versions that ApplyPlan must have."""
    requests = sound_requests(name)
    if name == "InstancesService.ApplyPlan":
        fleet = await server.stack.fleet()
        for each in requests:
            each.request_id, each.cluster_id = fleet.version, await server.stack.cluster_id()
            each.spec_version, each.instances_version = fleet.spec_version, fleet.instances_version
    return requests


@pytest.mark.parametrize("service", SERVICES)
async def test_generated_requests_are_answered_or_refused(server, service):
    failed = {}
    for name in (each for each in METHODS if each.startswith(f"{service}.")):
        for seed in range((60 if name in SOUND else 15) * EFFORT):
            chance = random.Random(f"{name} {seed}")
            request = chance.choice(await current(server, name))
            for _ in range(chance.randint(1, 4)):
                change(request, chance)
            if hasattr(request, "validate_only"):
                request.validate_only = True
            code, details = await server.outcome(name, request)
            if code in FAILURES:
                failed.setdefault(name, f"seed {seed}: {code}: {details}: {str(request)[:1000]}")
            if name == "InstancesService.Pause":
                await server.stack.resume_instances()
    assert not failed
    assert await server.scales_up()


async def test_bytes_that_are_no_message_are_refused(server):
    codes = {name: (await server.outcome(name, b"\x0a\xff"))[0] for name in METHODS}
    assert codes == dict.fromkeys(METHODS, "INVALID_ARGUMENT")


def _has_amounts(descriptor):
    return any(
        _has_amounts(field.message_type) if field.message_type else field.type == field.TYPE_DOUBLE
        for field in descriptor.fields
    )


def test_every_rpc_with_an_amount_has_a_sound_request():
    assert {name for name, each in METHODS.items() if _has_amounts(each.input_type)} <= set(SOUND)


async def test_amounts_that_are_negative_infinite_or_nan_are_refused(server):
    accepted = []
    # An update is judged against its cluster, and there is none here.
    for name in sorted(SOUND.keys() - {"ClusterService.UpdateCluster"}):
        for which, sound in enumerate(await current(server, name)):
            assert (await server.outcome(name, sound))[0] != "INVALID_ARGUMENT", name
            for index, (field, kind, _) in enumerate(numbers(sound)):
                for bad in (-2, math.nan, math.inf, -math.inf) if kind is float else (-2,):
                    code = "ABORTED"
                    while code == "ABORTED":
                        request = (await current(server, name))[which]
                        list(numbers(request))[index][2](bad)
                        code, _ = await server.outcome(name, request)
                    if code != "INVALID_ARGUMENT":
                        accepted.append((name, field.full_name, bad, code))
    assert not accepted
