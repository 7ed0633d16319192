"""Whatever a request to a hub holds, it is answered or refused, and other clusters are unharmed."""

import math
import random

import grpc
import pytest
from google.protobuf import json_format, message_factory

from heliostat.api.autoscaler.v1 import plan_pb2
from heliostat.api.hub.v1 import hub_pb2
from heliostat.api.telemetry.v1 import cost_pb2, telemetry_pb2
from heliostat.errors import LimitExceededError
from tests.hub.rig import TOKEN, event, hour, models, report, running_hub, savings, status, step
from tests.input.messages import change, numbers
from tests.input.seeded import EFFORT

METHODS = {
    method.name: method
    for module in (hub_pb2, cost_pb2, telemetry_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}
REFUSALS = {"INVALID_ARGUMENT", "NOT_FOUND", "FAILED_PRECONDITION", "RESOURCE_EXHAUSTED"}


def full_report(name, namespace):
    demand = {"kind": plan_pb2.DEMAND_KIND_REQUEST, "count": 2}
    return report(
        name,
        namespace,
        status=status(demand=[demand], plan={"unmet": [demand]}, waiting=[{"node_type": "cpu"}]),
        savings=savings(5),
        models=models("llama"),
        events=[event("a", count=1)],
        cost_steps=[step(hour(2), 2, 1, team=namespace), step(hour(1), 1)],
    )


@pytest.fixture
async def hub(tmp_path):
    async with running_hub(tmp_path) as client:
        await client.report(full_report("calm", "calm"))
        yield client


async def outcome(hub, name, raw):
    path = f"/{METHODS[name].containing_service.full_name}/{name}"
    call = hub.peer.channel.unary_stream(path)(raw, metadata=[("authorization", f"Bearer {TOKEN}")])
    try:
        async for _ in call:
            pass
    except grpc.aio.AioRpcError as error:
        return error.code().name, error.details()
    return "OK", ""


async def answers(hub, **filters):
    found = [await each(**filters) for each in (hub.clusters, hub.savings, hub.models)]
    found += await hub.events(**filters)
    for by in cost_pb2.GroupBy.values():
        found.append(await hub.cost(group_by=by, share_idle=bool(by), **filters))
    return found


@pytest.mark.virtual_time
async def test_generated_reports_spoil_no_answer(hub):
    before, codes = await answers(hub, namespace="calm"), set()
    for seed in range(500 * EFFORT):
        chance = random.Random(seed)
        request = full_report(f"c{seed % 50}", "noisy")
        request.ledger_id = f"ledger-{seed % 3}"
        for _ in range(chance.randint(1, 4)):
            change(request, chance)
        code, details = await outcome(hub, "Report", request.SerializeToString())
        assert code in {"OK", *REFUSALS}, f"seed {seed}: {details}"
        codes.add(code)
    assert {"OK", "INVALID_ARGUMENT"} <= codes

    assert await answers(hub, namespace="calm") == before
    listed = (await hub.clusters(page_size=1000, include_ended=True)).clusters
    details = [await hub.cluster(x.info.uid, namespace=x.info.namespace) for x in listed]
    for answer in (*await answers(hub), *details):
        json_format.MessageToJson(answer)
        assert "nan" not in str(answer).split()
        assert "inf" not in str(answer).split()


@pytest.mark.virtual_time
@pytest.mark.parametrize("name", sorted(METHODS.keys() - {"Report", "Backup"}))
async def test_generated_requests_are_answered_or_refused(hub, name):
    for seed in range(100 * EFFORT):
        chance = random.Random(f"{name} {seed}")
        request = message_factory.GetMessageClass(METHODS[name].input_type)()
        for _ in range(chance.randint(1, 4)):
            change(request, chance)
        code, details = await outcome(hub, name, request.SerializeToString())
        assert code in {"OK", *REFUSALS}, f"seed {seed}: {details}: {str(request)[:1000]}"


@pytest.mark.virtual_time
async def test_amounts_that_are_not_finite_are_refused(hub):
    for index, (field, kind, _) in enumerate(numbers(full_report("a", "b"))):
        for bad in (math.nan, math.inf) if kind is float else ():
            request = full_report("a", "b")
            list(numbers(request))[index][2](bad)
            code, _ = await outcome(hub, "Report", request.SerializeToString())
            assert code == "INVALID_ARGUMENT", field.full_name


async def test_bytes_that_are_no_message_and_a_report_that_is_too_large_are_refused(hub):
    codes = {name: (await outcome(hub, name, b"\x0a\xff"))[0] for name in METHODS}
    assert codes == dict.fromkeys(METHODS, "INVALID_ARGUMENT")
    broken_status = report().SerializeToString() + b"\x2a\x02\x0a\xff"
    assert (await outcome(hub, "Report", broken_status))[0] == "INVALID_ARGUMENT"

    with pytest.raises(LimitExceededError, match="2097152"):
        await hub.report(report(events=[event(n, message="x" * 15_000) for n in range(150)]))
    assert len((await hub.clusters()).clusters) == 1
