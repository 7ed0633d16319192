"""Which lines Ray's drivers are sent, and by whom. `tests/e2e` shows them printed."""

import asyncio
import itertools
from dataclasses import replace
from types import SimpleNamespace

import pytest
from google.protobuf import descriptor_pb2

from heliostat.api.state.v1.state_pb2 import TellDriversRequest
from heliostat.errors import InvalidInputError, RefusedError, UnavailableError
from heliostat.feeds.fleet import FleetReading
from heliostat.model.fleet import Backoff
from heliostat.model.plan import DemandKind, Launch, Plan, Removal, Unmet
from heliostat.model.reason import Reason
from heliostat.model.write_status import Mode, WriteStatus
from heliostat.providers import READ_ONLY_PROVIDER
from heliostat_autoscaler.latest_round import Decision, LatestRound
from heliostat_autoscaler.reporting.driver_log import DriverLines
from heliostat_autoscaler.reporting.driver_messages import Decided, Observed
from heliostat_state.gcs.driver_log import publish_lines
from tests.state.caller import state_service
from tests.support.values import NOW, fleet_of, node, node_type, on_provider, snapshot_of, spec_of
from tests.support.virtual_time import VirtualTimeLoop

GPU = node_type("gpu", {"CPU": 4, "GPU": 1, "memory": 2**30})
WHY = Reason("DEMAND", "for pending work")
STEADY = Plan(WHY)


def sent_in_a_burst(*, standing=None, leads=True, read_only=False, failure=None):
    """The messages, while 1,000 nodes are launched one by one and join over 100 s."""
    messages, rounds = [], LatestRound(NOW, decision=Decision(STEADY, NOW, 0))
    spec = on_provider(spec_of(GPU), READ_ONLY_PROVIDER if read_only else "fake")
    rounds.view = FleetReading(None, spec, fleet_of(), standing or WriteStatus())

    async def call(method, request):
        messages.append(list(request.lines))
        if failure:
            raise failure

    async def burst():
        peer = SimpleNamespace(channel=SimpleNamespace(), call=call)
        peer.channel.unary_unary = peer.channel.unary_stream = lambda *_, **__: None
        drivers = DriverLines(rounds, peer, lambda: leads, lambda: NOW)
        sending, nodes = asyncio.create_task(drivers.run()), snapshot_of().nodes
        for joined in (node(str(number), GPU) for number in range(1000)):
            nodes = nodes.updated({joined.id: joined})
            rounds.reading = SimpleNamespace(snapshot=replace(snapshot_of(), nodes=nodes))
            drivers.applied(Plan(WHY, (Launch("gpu", 1, WHY),)))
            drivers.round_ended()
            await asyncio.sleep(0.1)
        await asyncio.sleep(60)
        assert not sending.done()

    with asyncio.Runner(loop_factory=VirtualTimeLoop) as runner:
        runner.run(burst())
    return messages


def test_burst_of_a_thousand_nodes_makes_a_few_lines_that_count_them_all():
    lines = list(itertools.chain(*sent_in_a_burst()))
    assert len(lines) < 20
    assert sum(int(line.split()[1]) for line in lines if line.startswith("Adding")) == 1000
    assert lines[-1] == "Resized to 1,000 nodes: 4000 CPU, 1000 GPU."


@pytest.mark.parametrize(
    "role",
    [
        {"leads": False},
        {"read_only": True},
        {"standing": WriteStatus(Mode.SHADOW)},
        {"standing": WriteStatus(exclusion=Reason("OTHER_WRITER", "another has the cluster"))},
    ],
    ids=["standby", "observer", "shadow", "another writer"],
)
def test_only_the_acting_writer_sends_lines(role):
    assert not sent_in_a_burst(**role)


@pytest.mark.parametrize("failure", [UnavailableError("no GCS"), KeyError("a bug")], ids=repr)
def test_lines_that_fail_are_not_sent_again_and_later_ones_still_are(failure):
    assert sent_in_a_burst(failure=failure) == sent_in_a_burst()


def test_many_types_and_reasons_are_summed_up():
    decided = Decided()
    launches = tuple(Launch(f"t{n}", n, WHY) for n in range(1, 51))
    removals = tuple(Removal(str(n), "gpu", Reason("IDLE", f"idle for {n} s")) for n in range(1000))
    decided.add(Plan(WHY, launches, removals))
    assert decided.take() == [
        *(f"Adding {n} nodes of type t{n}: for pending work." for n in (50, 49, 48)),
        "Adding nodes of 47 more types; see `heliostat status`.",
        "Removing 1,000 nodes of type gpu: idle for 0 s.",
    ]
    assert not decided.take()


def test_each_failure_is_told_once_and_one_from_an_earlier_run_is_not():
    def news(backoff):
        return observed.news(fleet_of(backoffs=[backoff]), snapshot_of(), STEADY, NOW)

    observed, old = Observed(), Backoff("gpu", 1, 2, "quota.", NOW - 99, NOW - 90, NOW - 85)
    assert not news(old)
    again = replace(old, fail_time_s=NOW, retry_time_s=NOW + 10)
    assert news(again) == [
        "Warning: failed to launch 2 nodes of type gpu: quota. The type is backed off for 10 s."
    ]
    assert not news(again)


def test_demand_that_can_never_run_is_told_at_once_and_every_five_minutes():
    never = Unmet(DemandKind.REQUEST, 0, 3, "{64 CPU}", Reason("NO", "no type fits"), True)
    plan = Plan(WHY, unmet=(never, never._replace(description="{1 CPU}", infeasible=False)))
    observed, line = Observed(), "Error: 3 requests for {64 CPU} can never run: no type fits."
    told = [observed.news(fleet_of(), snapshot_of(), plan, NOW + s) for s in (0, 299, 300)]
    assert told == [[line], [], [line]]


def test_work_that_waits_at_a_maximum_is_told_once_however_often_it_comes_and_goes():
    full = Reason("TYPE_MAXIMUM", "gpu is at its maximum of 1")
    plan = Plan(WHY, unmet=(Unmet(DemandKind.REQUEST, 0, 2, "{1 GPU}", full, False),))
    observed, rounds = Observed(), ((plan, 0), (Plan(WHY), 1), (plan, 2), (plan, 300))
    told = [observed.news(fleet_of(), snapshot_of(), each, NOW + s) for each, s in rounds]
    line = "Warning: work that needs {1 GPU} waits: gpu is at its maximum of 1."
    assert told == [[line], [], [], [line]]
    growing = replace(plan, launches=(Launch("gpu", 1, WHY),))
    (paused,) = Observed().news(fleet_of(), snapshot_of(), growing, NOW, Reason("PAUSED", ""))
    assert "waits: scaling is paused; if Heliostat acted" in paused


@pytest.mark.parametrize("lines", [[], ["x"] * 101, ["x" * 1001]], ids=["none", "many", "long"])
async def test_state_service_refuses_lines_beyond_its_limits(lines):
    async with state_service() as state:
        with pytest.raises(InvalidInputError, match="lines"):
            await state.call(state.ours.TellDrivers, TellDriversRequest(lines=lines))


@pytest.mark.parametrize(
    "services",
    [None, ["NewPubSubService", "ObservabilityPubSubService"], ["InternalPubSubGcsService"]],
    ids=["no descriptors", "other services", "other messages"],
)
async def test_nothing_is_published_to_a_gcs_whose_descriptors_are_unfamiliar(services):
    request = ".ray.rpc.GcsPublishRequest"
    method = {"name": "GcsPublish", "input_type": request, "output_type": request}
    file = descriptor_pb2.FileDescriptorProto(
        name="gcs_service.proto",
        package="ray.rpc",
        message_type=[{"name": "GcsPublishRequest"}],
        service=[{"name": name, "method": [method]} for name in services or ()],
    )
    called, files = [], [file.SerializeToString()] if services else []

    async def send(path, request):
        called.append(path.rpartition("/")[2])
        return SimpleNamespace(
            file_descriptor_response=SimpleNamespace(file_descriptor_proto=files)
        )

    client = SimpleNamespace(channel=SimpleNamespace(unary_unary=lambda path, *_: path), send=send)
    with pytest.raises(RefusedError, match="upgrade Heliostat"):
        await publish_lines(client, ["a line"], "")
    assert called == ["ServerReflectionInfo"]
