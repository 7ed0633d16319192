"""The instances service follows the hub's default policy, and the other services see it."""

import asyncio

import grpc
import pytest

from heliostat.api.autoscaler.v1 import autoscaler_pb2
from heliostat.api.hub.v1 import relay_pb2, relay_pb2_grpc
from heliostat.api.state.v1.state_pb2 import FRESHNESS_FRESH
from heliostat.api.telemetry.v1 import telemetry_pb2
from heliostat.model.write_status import Mode
from heliostat_instances import hub_defaults
from heliostat_instances.hub_defaults import POLL_S, POLL_WITHOUT_HUB_S
from heliostat_instances.service import InstancesService

HUB = "hub:7464"
RATES = "rates: {cpu: 1, memory_gib: 0}"


class Relay(relay_pb2_grpc.HubRelayServiceServicer):
    def __init__(self):
        self.answer = grpc.StatusCode.UNAVAILABLE
        self.calls = 0

    async def GetDefaultPolicy(self, request, context):
        self.calls += 1
        if isinstance(self.answer, grpc.StatusCode):
            await context.abort(self.answer, "as the test says")
        return relay_pb2.GetDefaultPolicyResponse(policy=self.answer, hub_address=HUB)

    async def RecordStatus(self, request, context):
        await context.abort(grpc.StatusCode.UNIMPLEMENTED, "as the test says")

    async def serve(self, answer):
        self.answer = answer
        await asyncio.sleep(POLL_S + 2)


@pytest.fixture
def relay(stack, monkeypatch):
    """It stands in for the telemetry service's."""
    stand_in, register = Relay(), InstancesService.register

    def with_relay(service, server):
        relay_pb2_grpc.add_HubRelayServiceServicer_to_server(stand_in, server)
        return register(service, server)

    monkeypatch.setattr(InstancesService, "register", with_relay)
    stack.config["provider"]["heliostat"] = {"load_lag_s": 1}
    stack.write_config()
    return stand_in


async def shown(stack):
    """The price of a node, the settings that the hub gave, and the warnings about it."""
    await stack.beat("head")
    status = await stack.until(stack.status, lambda status: status.node_types, "a round")
    [price] = (each.estimated_price_per_hour for each in status.node_types if each.name == "cpu")
    from_hub = {x.key: x.value for x in status.settings if x.from_hub and x.source == HUB}
    return price, from_hub, [each for each in status.warnings if "hub" in each]


async def config_events(stack):
    events = await stack.events()
    return [x.reason.code for x in events if x.kind == telemetry_pb2.EVENT_KIND_CONFIG]


IN_USE = (4, {"rates.cpu": "1", "rates.memory_gib": "0"}, [])
NONE = (0.2, {}, [])


@pytest.mark.parametrize("mode", [Mode.ACTIVE, Mode.SHADOW])
async def test_cluster_starts_without_defaults_and_each_change_is_one_event(stack, relay, mode):
    async with stack.running(mode=mode):
        assert await shown(stack) == NONE
        await relay.serve(RATES)
        assert await shown(stack) == IN_USE
        own = (await stack.status()).settings[0]
        assert (own.key, own.source) == (
            "load_lag_s",
            f"{stack.folder}/cluster.yaml: provider.heliostat",
        )
        await relay.serve(f"# Only a comment is new.\n{RATES}")
        assert await config_events(stack) == ["CONFIG_LOADED"]
        await relay.serve("{}")
        assert await shown(stack) == NONE
        assert await config_events(stack) == ["CONFIG_LOADED"] * 2


async def test_defaults_outlast_an_edit_of_the_config_and_a_bad_text(stack, relay):
    async with stack.running():
        await relay.serve(RATES)
        stack.config["max_workers"] = 3
        stack.write_config()
        await relay.serve('{optimize_for: fastest, "\\ud800": 1}')
        await asyncio.sleep(3 * POLL_S)
        *in_use, [warning] = await shown(stack)
        assert (*in_use, []) == IN_USE
        assert "stay as they were" in warning
        assert (await config_events(stack)).count("CONFIG_INVALID") == 1
        await relay.serve(RATES)
        assert await shown(stack) == IN_USE


async def test_key_that_could_end_work_is_named_and_not_applied(stack, relay):
    async with stack.running():
        await relay.serve(f"{RATES}\nover_maximum_deadline_s: 0")
        *in_use, [warning] = await shown(stack)
        assert (*in_use, []) == IN_USE
        assert "not applied: 'over_maximum_deadline_s'" in warning
        assert not (await stack.fleet()).spec.policy.HasField("over_maximum_deadline")


async def test_copy_is_used_after_a_restart_until_the_cluster_has_no_hub(stack, relay):
    async with stack.running():
        await relay.serve(RATES)
        await relay.serve("rates: [")
    relay.answer = grpc.StatusCode.UNAVAILABLE
    async with stack.running():
        assert (await stack.fleet()).spec.hub_defaults.rates.cpu == 1
        await asyncio.sleep(60)
        assert await shown(stack) == IN_USE
    relay.answer, relay.calls = grpc.StatusCode.UNIMPLEMENTED, 0
    async with stack.running():
        await asyncio.sleep(POLL_WITHOUT_HUB_S / 2)
        assert (await shown(stack), relay.calls) == (NONE, 1)
    assert not (stack.folder / "state" / hub_defaults.FILE_NAME).exists()


@pytest.mark.parametrize("content", ["{", '{"version": 2}', '{"version": 1, "policy": "["}'])
async def test_unusable_copy_does_not_stop_scaling(stack, relay, content):
    (stack.folder / "state").mkdir()
    (stack.folder / "state" / hub_defaults.FILE_NAME).write_text(content)
    async with stack.running():
        [warning] = (await shown(stack))[2]
        assert "no defaults are used until the hub answers" in warning
        await stack.beat("head", waiting=[(1, {"CPU": 4})])
        await stack.until_states(STARTING=1)
        await relay.serve(RATES)
        assert await shown(stack) == IN_USE


async def test_what_if_lays_its_policy_and_config_over_the_defaults(stack, relay):
    async def price(**fields):
        extra = [{"request": {"resources_bundle": {"CPU": 4}}, "count": 1}]
        request = autoscaler_pb2.WhatIfRequest(extra_requests=extra, **fields)
        return (await stack.peer.call(stack.autoscaler.WhatIf, request)).plan.price_per_hour

    async with stack.running():
        await relay.serve(RATES)
        await stack.beat("head")
        await stack.until(stack.status, lambda x: x.freshness == FRESHNESS_FRESH, "a snapshot")
        config = (stack.folder / "cluster.yaml").read_text()
        assert [await price(), await price(config=config)] == [4, 4]
        assert await price(policy="rates: {cpu: 2}") == 8
