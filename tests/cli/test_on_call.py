"""What `status` and `why` tell an operator, from all four services."""

import asyncio
import io
import json
import re

import pytest
from rich.console import Console

from heliostat.api.autoscaler.v1 import autoscaler_pb2, chain_pb2
from heliostat.api.telemetry.v1 import telemetry_pb2, telemetry_pb2_grpc
from heliostat.errors import InvalidInputError, NotFoundError
from heliostat.model.provider import Phase, WaitReason
from heliostat.wire.times import seconds, timestamp
from heliostat_cli import queries
from heliostat_cli.commands.top.frame import frame
from heliostat_cli.commands.top.watch import Watch
from heliostat_cli.render.events import clock
from heliostat_cli.render.status import status_view
from heliostat_cli.render.why import past_view, why_view
from tests.cli.processes import heliostat
from tests.services.stack import Stack

pytestmark = pytest.mark.virtual_time

NO_ROOM = "0/9 nodes are available"
HOSTILE = "[red]a\x1b[2J'\n<b>"
MARKUP = "[red]a'[/]"
SPELT_OUT = r"[red]a\x1b[2J'\n<b>"


@pytest.fixture
def stack(tmp_path):
    return Stack(tmp_path)


def printed(view, width=80):
    console = Console(file=io.StringIO(), width=width)
    console.print(view, crop=False)
    return console.file.getvalue()


def links(answer, number=0):
    return [
        f"{chain_pb2.Stage.Name(each.stage).removeprefix('STAGE_')} {each.reason.message}"
        for each in (answer.chains[number].steps if answer.chains[number:] else ())
    ]


async def explained(stack, subject, words):
    await stack.until(stack.status, lambda status: status.HasField("plan"), "a plan")
    return await stack.until(
        lambda: queries.explain(stack.peer, subject), lambda a: words in str(a.chains), words
    )


async def hold_up_gpus(stack, detail=NO_ROOM):
    await stack.beat("head", waiting=[(3, {"GPU": 1})])
    await stack.until_states(STARTING=3)
    for name in stack.cloud.of_type("gpu"):
        stack.cloud.set_phase(name, Phase.PENDING, detail, WaitReason.UNSCHEDULABLE)
    await stack.until(stack.status, lambda s: [x.hosts for x in s.waiting] == [3], "three to wait")
    return await explained(stack, "", "pending tasks or actors")


def large_status():
    names = [f"a-long-name-of-a-worker-group-{number}" for number in range(60)]
    return autoscaler_pb2.Status(
        problem="the provider says " + "no " * 200,
        cluster_name="big",
        standing={"mode": "MODE_ACTIVE", "pause": {"reason": "because " * 60}},
        plan={"summary": {"message": "waiting for 900 nodes to join"}},
        cost={"per_hour": 91234.5, "idle_per_hour": 9123.45, "idle_share": 0.1},
        node_types=[
            {"name": name, "busy": 1500, "lost": 1, "cost_per_hour": 100 * number}
            | {"max_workers": 10_000, "configured": True}
            for number, name in enumerate(names)
        ],
        usage={f"resource-{number}": {"used": 1, "total": 2} for number in range(50)},
        demand=[{"kind": 1, "description": f"{{{n} CPU}}", "count": 10**6} for n in range(500)],
        waiting=[
            {"node_type": name, "hosts": 15, "detail": f"{name} full " * 99} for name in names
        ],
        warnings=[f"thing {number} is wrong " * 20 for number in range(30)],
    )


def test_status_of_a_large_cluster_fits_one_screen_and_says_what_is_cut():
    text = printed(status_view(large_status()))
    assert len(text.splitlines()) <= 23
    assert max(map(len, text.splitlines())) <= 80
    for words in ("is unhealthy", "91,234.50 an hour, of which 10%", "5,900.00", "498 more shapes"):
        assert words in text
    assert re.findall(r"\d+\s+of\s+(\d+)", text.partition("Not shown: ")[2]) == [
        "60",
        "60",
        "30",
    ]


def test_status_with_no_limit_cuts_nothing():
    text = printed(status_view(large_status(), None), 240)
    assert "Not shown" not in text
    assert all(words in text for words in ("group-0 ", "(499 CPU each)", "resource-49"))


async def test_cost_is_one_total_with_its_idle_and_estimated_parts(stack):
    stack.config["provider"]["heliostat"]["prices"] = {"head": 0, "gpu": 5}
    stack.write_config()
    async with stack.running():
        for name, idle_s in (("head", 0), ("gpu-1", 0), ("gpu-2", 1), ("cpu-1", 0)):
            await stack.beat(name, idle_s=idle_s)
        status = await stack.until(stack.status, lambda s: s.cost.estimated_per_hour, "a cost")
    cost, guess = status.cost, 4 * 0.034 + 16 * 0.004
    assert (cost.per_hour, cost.idle_per_hour) == pytest.approx((10 + guess, 5))
    text = printed(status_view(status))
    assert "Cost: 10.20 an hour, of which 49% (5.00) is idle; *0.20 estimated" in text
    assert re.search(r"^gpu .* 10\.00\ncpu .* \*0\.20$", text, re.MULTILINE)


async def test_chain_runs_from_the_request_to_the_provider_and_the_deadline(stack):
    async with stack.running():
        answer = await hold_up_gpus(stack)
        assert links(await queries.explain(stack.peer, "gpu")) == links(answer)
        assert not (await queries.explain(stack.peer, "cpu")).chains
        of_host = await explained(stack, "gpu-1", "instance was created")
    assert links(answer) == [
        "RAY needs room for 3 tasks or actors (1 GPU each)",
        'HELIOSTAT launched 3 nodes of type "gpu" for 3 pending tasks or actors (1 GPU each), '
        "at 15.00 an hour",
        f"PROVIDER {NO_ROOM}",
        "NEXT if the node is still held up, Heliostat tries other node types",
    ]
    assert links(of_host)[0] == "RAY asked for room for 3 pending tasks or actors (1 GPU each)"
    assert links(of_host)[-2:] == links(answer)[-2:]
    _, launch, held, due = answer.chains[0].steps
    assert seconds(due.time) - seconds(held.time) == pytest.approx(300)
    text = printed(why_view(answer), 240)
    assert f"decision {launch.decision_id[:8]}" in text
    assert re.search(rf"-> Next +{clock(seconds(due.time))} .*\(in 5 min\)", text)


async def test_refused_launch_is_followed_to_the_providers_words_and_the_retry(stack):
    stack.cloud.quotas["gpu"] = 0
    async with stack.running():
        await stack.beat("head", waiting=[(2, {"GPU": 1})])
        answer = await explained(stack, "", "Heliostat tries")
        await queries.pause(stack.peer, None, "lunch")
        paused = await explained(stack, "", "nothing is launched")
    first = "scaling is paused; if Heliostat acted, some would still wait: "
    assert links(paused)[:3] == [
        each.replace("launches nothing: ", f"launches nothing: {first}")
        for each in links(answer)[:3]
    ]
    assert re.fullmatch("NEXT nothing is launched: .*paused.*lunch", links(paused)[3])
    assert links(answer)[0] == "RAY needs room for 2 tasks or actors (1 GPU each)"
    assert links(answer)[2:] == [
        'PROVIDER a launch of node type "gpu" failed: the quota for gpu is 0',
        'NEXT Heliostat tries node type "gpu" again',
    ]


async def test_demand_that_nothing_fits_and_a_pause_each_end_in_their_cure(stack):
    async with stack.running():
        await stack.fleet()
        await queries.pause(stack.peer, None, "lunch")
        await stack.beat("head", waiting=[(2, {"TPU": 1}), (1, {"CPU": 4})])
        answer = await explained(stack, "", "would launch 1 node")
    assert "until the config has a node type" in links(answer)[-1]
    assert re.fullmatch("NEXT nothing is launched: .*paused.*lunch", links(answer, 1)[-1])


@pytest.mark.real_time
async def test_machine_that_is_gone_is_followed_from_its_request_to_its_end(stack):
    stack.config["provider"]["heliostat"]["load_lag_s"] = 0
    stack.write_config()
    async with stack.running():
        await stack.beat("head", waiting=[(1, {"GPU": 1})])
        await stack.until_states(STARTING=1)
        await stack.beat("head")
        await stack.beat("gpu-1", idle_s=1)
        await explained(stack, "gpu-1", "drains the node, unless work needs it first")
        await stack.beat("gpu-1", idle_s=90)
        await stack.until_states(DRAINING=1)
        await stack.beat("gpu-1", idle_s=90, stopped=True)
        answer = await explained(stack, "gpu-1", "the instance is gone")
        bought, removed = (x.decision_id for x in answer.chains[0].steps if x.decision_id)
        launch = await explained(stack, bought[:6].upper(), "gpu-1: the instance has gone since")
        assert (await queries.past(stack.peer, bought[:8], 0, None)).events
        removal = await queries.explain(stack.peer, removed)

        words = ("why", "gpu", "--since", "1h", "--at", clock(stack.clock())[-8:])
        words += ("--address", stack.peer.address)
        listed = (await asyncio.to_thread(heliostat, *words)).stdout
        early = await queries.past(stack.peer, "", None, seconds(removal.history[0].time))
        with pytest.raises(NotFoundError, match="'nobody'"):
            await queries.past(stack.peer, "nobody", 0, None)
    story = links(answer)
    assert story[:4] == [
        "RAY asked for room for 1 pending task or actor (1 GPU)",
        'HELIOSTAT launched 1 node of type "gpu", at 5.00 an hour',
        "PROVIDER the instance was created",
        "RAY Ray lists the node as alive",
    ]
    assert story[4].startswith("HELIOSTAT decided to remove the node: the node has been idle for")
    assert (story[5], story[-1]) == ("RAY the node is draining", "PROVIDER the instance is gone")
    assert (launch.decision_id, links(launch)[:2]) == (bought, story[:2])
    assert links(removal)[-1] == "PROVIDER gpu-1: the instance is gone"
    assert re.search(f"{bought[:8]}  launch 1 x gpu.*{removed[:8]}  remove gpu-1", listed, re.S)
    assert re.findall("launch 1|remove gpu", printed(past_view(early))) == ["launch 1"]


async def test_stand_in_id_of_a_launch_leads_to_its_machine(stack):
    stack.cloud.makes_machines = False
    async with stack.running():
        await stack.beat("head", waiting=[(1, {"GPU": 1})])
        await stack.until_states(REQUESTED=1)
        (launch,) = (await stack.fleet()).instances
        await explained(stack, launch.id, "has created no instance yet")
        stack.cloud.fill(type("Spec", (), {"hosts_per_replica": lambda _: 1}))
        await stack.until_states(STARTING=1)
        assert (await explained(stack, launch.id, "instance was created")).instance_id == "gpu-1"


async def test_prefix_of_two_decisions_is_refused_with_both(stack):
    events = [
        {"id": name, "decision_id": name, "kind": "EVENT_KIND_LAUNCH"}
        | {"time": timestamp(stack.clock())}
        for name in ("abcd01", "abcd02")
    ]
    async with stack.running():
        record = telemetry_pb2_grpc.TelemetryServiceStub(stack.peer.channel).RecordEvents
        await stack.peer.call(record, telemetry_pb2.RecordEventsRequest(events=events))
        await explained(stack, "", "")
        with pytest.raises(InvalidInputError, match="abcd01, abcd02"):
            await queries.explain(stack.peer, "abcd")


async def test_chain_and_top_do_without_the_telemetry_service(stack):
    async with stack.running(telemetry=False):
        await stack.beat("head", waiting=[(1, {"GPU": 1})])
        answer = await explained(stack, "", "launched 1 node")
        await (watch := Watch(stack.peer, 600)).begin()
    assert "the history cannot be read" in answer.warnings[0]
    assert watch.samples[-1][1:] == (1, 1)


@pytest.mark.real_time
async def test_names_stay_text_in_every_view(stack):
    stack.config["available_node_types"][MARKUP] = {"resources": {"TPU": 1}}
    stack.config["cluster_name"] = "[bold]:fire:"
    stack.write_config()
    async with stack.running():
        await hold_up_gpus(stack, HOSTILE)
        await stack.beat("head", waiting=[(3, {"GPU": 1}), (1, {"TPU": 1}), (1, {HOSTILE: 1})])
        await stack.until_states(STARTING=4)
        of_type = await explained(stack, MARKUP, "pending task or actor")
        await queries.pause(stack.peer, None, HOSTILE)
        status = await stack.until(stack.status, lambda s: s.standing.pause.reason, "the pause")
        await (watch := Watch(stack.peer, 600)).begin()
        views = [
            status_view(status),
            why_view(of_type),
            why_view(await queries.explain(stack.peer, "")),
            why_view(await queries.explain(stack.peer, "gpu-1")),
            why_view(await queries.explain(stack.peer, of_type.history[0].decision_id)),
            past_view(await queries.past(stack.peer, "", 0, None)),
            frame(watch, Console().options, 60),
        ]
        words = ("top", "-o", "json", "--address", stack.peer.address)
        data = json.loads((await asyncio.to_thread(heliostat, *words)).stdout)
    for text in (printed(view, 240) for view in views):
        assert SPELT_OUT in text or MARKUP in text
        assert "\x1b" not in text
    for words in ("[bold]:fire: (fake provider)", MARKUP):
        assert words in printed(views[0], 240)
    assert re.search(rf" for \d+ s: {re.escape(SPELT_OUT)}", printed(views[0], 240))
    assert MARKUP in [each["name"] for each in data["status"]["node_types"]]
    assert data["status"]["cost"]["estimated_per_hour"] > 0
