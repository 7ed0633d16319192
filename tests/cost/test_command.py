"""`heliostat cost` and the ledger's RPCs, against running services."""

import asyncio
import csv
import json
import math
from datetime import UTC, datetime

import pytest

from heliostat.api.autoscaler.v1.autoscaler_pb2 import GetStatusRequest
from heliostat.api.telemetry.v1 import cost_pb2, cost_pb2_grpc
from heliostat.errors import InvalidInputError
from heliostat.wire.cost import write_range
from heliostat.words.text import as_spreadsheet_text
from heliostat.words.times import read_time
from heliostat_autoscaler.reporting import cost_meter
from tests.cli.processes import heliostat
from tests.services.stack import Stack

HOSTILE = '=HYPERLINK("x"),[red]\x1b[2J'
NOON = datetime.now(UTC).replace(hour=12, minute=0, second=0, microsecond=0).timestamp() - 86_400


async def record(stack, start_s=NOON, end_s=NOON + 3600, charges=(), **fields):
    entry = {"node_type": "gpu", "activity": "ACTIVITY_BUSY", "node_hours": 2, "cost": 6} | fields
    period = cost_pb2.CostPeriod(
        range=write_range(start_s, end_s),
        entries=[entry],
        charges=[{"node_type": "gpu", "activity": "ACTIVITY_BUSY"} | each for each in charges],
    )
    stub = cost_pb2_grpc.CostServiceStub(stack.peer.channel)
    await stack.peer.call(stub.RecordCost, cost_pb2.RecordCostRequest(periods=[period]))


async def cost(stack, *arguments, status=0):
    done = await asyncio.to_thread(heliostat, "cost", "--address", stack.peer.address, *arguments)
    assert (done.returncode, bool(done.stderr)) == (status, bool(status)), done.stderr
    return done.stdout + done.stderr


@pytest.mark.virtual_time
async def test_running_cluster_is_booked_and_the_books_outlive_a_restart(tmp_path, monkeypatch):
    monkeypatch.setattr(cost_meter, "SEND_EVERY_S", 0.05)
    monkeypatch.setattr(cost_meter, "READ_EVERY_S", 0.05)
    stack = Stack(tmp_path)

    async def entries():
        stub = cost_pb2_grpc.CostServiceStub(stack.peer.channel)
        answer = await stack.peer.call(stub.GetCost, cost_pb2.GetCostRequest(node_type="gpu"))
        return {cost_pb2.Activity.Name(each.activity): each for each in answer.entries}

    async with stack.running():
        await stack.beat("head", waiting=[(1, {"GPU": 1})])
        await stack.until(entries, lambda found: "ACTIVITY_STARTING" in found, "a starting node")
        await stack.beat("head")
        await stack.beat(stack.cloud.of_type("gpu")[0])
        await stack.until(entries, lambda found: "ACTIVITY_BUSY" in found, "a busy node")
    async with stack.running(autoscaler=False):
        busy = (await entries())["ACTIVITY_BUSY"]
    assert (busy.cost / busy.node_hours, busy.estimated) == (pytest.approx(5), False)


async def test_all_three_forms_mark_estimates_and_gaps_and_keep_names_as_text(tmp_path):
    async with Stack(tmp_path).running(autoscaler=False) as stack:
        assert json.loads(await cost(stack, "--since", "1h", "-o", "json"))["cost"] is None
        await record(stack)
        idle = {"node_type": HOSTILE, "activity": "ACTIVITY_IDLE_SPARE", "estimated": True}
        await record(stack, NOON + 7200, NOON + 9000, cost=1.5, **idle)
        text, data, table = await asyncio.gather(
            *(cost(stack, "--output", form) for form in ("text", "json", "csv"))
        )
        assert "'gpo' is not on record" in await cost(stack, "--node-type", "gpo", status=1)
    assert "\x1b" not in text
    for words in ("[red]", "*7.50", "spare capacity", "1.50 is from estimated prices", "Gap: "):
        assert words in text
    data = json.loads(data)
    assert (data["cost"], data["estimated_cost"]) == (pytest.approx(7.5), pytest.approx(1.5))
    assert [(each["state"], each["cause"]) for each in data["entries"]] == [
        ("idle", "spare"),
        ("busy", ""),
    ]
    # The second gap runs from the end of the record until now.
    assert len(data["gaps"]) == 2
    hostile, _, gap, _ = csv.DictReader(table.splitlines())
    assert (hostile["node_type"][:2], hostile["cost"], hostile["estimated"]) == (
        "'=",
        "1.500000",
        "true",
    )
    assert (gap["state"], gap["cost"], gap["start"][10:]) == ("unrecorded", "", "T13:00:00Z")


async def test_rows_by_owner_add_up_in_all_three_forms_and_keep_names_as_text(tmp_path):
    charges = [
        {"job": HOSTILE, "team": "ml", "cost": 3, "node_hours": 1, "gpu_hours": 4},
        {"job": "02000000", "cost": 1.5, "sampled_cost": 1.5, "node_hours": 0.5},
    ]
    async with Stack(tmp_path).running(autoscaler=False) as stack:
        await record(stack, charges=charges)
        await record(stack, NOON + 3600, NOON + 7200, activity="ACTIVITY_IDLE_UNUSED")
        text, data, table = await asyncio.gather(
            *(cost(stack, "--by", "job", "--output", form) for form in ("text", "json", "csv"))
        )
        shared = json.loads(await cost(stack, "--by", "team", "--share-idle", "-o", "json"))
        assert "--share-idle needs --by" in await cost(stack, "--share-idle", status=2)
    assert "\x1b" not in text
    for words in ("[red]", "GPU-hours", "1.50 (12%) is for tasks", "1.50 (12%) was held by work"):
        assert words in text
    assert [(each["name"], each["cost"]) for each in json.loads(data)["groups"]] == [
        (HOSTILE, pytest.approx(3)),
        ("02000000", pytest.approx(1.5)),
        ("(unattributed)", pytest.approx(1.5)),
        ("(idle)", pytest.approx(6)),
    ]
    assert {each["name"]: each["cost"] for each in shared["groups"]} == pytest.approx(
        {"ml": 7, "(no team)": 3.5, "(unattributed)": 1.5}
    )
    *groups, gap = csv.DictReader(table.splitlines())
    assert [each["job"][:2] for each in groups] == ["'=", "'0", "(u", "(i"]
    assert (sum(float(each["cost"]) for each in groups), groups[0]["gpu_hours"]) == (12, "4.000000")
    assert (gap["kind"], gap["cost"]) == ("unrecorded", "")


@pytest.mark.virtual_time
@pytest.mark.parametrize(("prices", "currency"), [({"gpu": 5}, ""), ({}, "USD")])
async def test_status_and_cost_agree_on_the_idle_part_of_a_busy_node(tmp_path, prices, currency):
    stack = Stack(tmp_path)
    stack.config |= {
        "cluster_name": "prod",
        "provider": {"type": "fake", "heliostat": {"prices": prices}},
    }
    stack.write_config()

    async def status():
        return (await stack.peer.call(stack.autoscaler.GetStatus, GetStatusRequest())).status

    async def by_cluster():
        request = cost_pb2.GetCostRequest(group_by=cost_pb2.GROUP_BY_CLUSTER)
        return await stack.peer.call(
            cost_pb2_grpc.CostServiceStub(stack.peer.channel).GetCost, request
        )

    async with stack.running():
        await stack.beat("gpu-1", available_resources={"CPU": 4, "GPU": 0.9})
        now = await stack.until(status, lambda found: found.cost.per_hour, "a cost")
        await stack.jump_clock(20)
        booked = await stack.until(by_cluster, lambda found: found.cost, "a record")
    assert 0.9 < now.cost.idle_share < 0.92
    assert {each.name: each.cost / booked.cost for each in booked.groups} == pytest.approx(
        {"prod": 1 - now.cost.idle_share, "(idle)": now.cost.idle_share}, rel=1e-4
    )
    assert booked.currency == currency


async def test_faulty_period_is_refused_with_its_field(tmp_path):
    async with Stack(tmp_path).running(autoscaler=False) as stack:
        for fault, words in (
            ({"cost": math.nan}, "cost must be from 0"),
            ({"node_hours": -1}, "node_hours and cost"),
            ({"activity": 99}, "activity"),
            ({"charges": [{"cost": 4}, {"cost": 4}]}, "the charges for 'gpu' add up to more"),
            ({"charges": [{"node_type": "cpu", "cost": 1}]}, "more than their entry"),
            ({"charges": [{"gpu_hours": math.inf}]}, "and costs must be from 0"),
            ({"charges": [{"unused_cost": 1}]}, "more than their entry"),
            ({"charges": [{"activity": "ACTIVITY_STARTING"}]}, "must be ACTIVITY_BUSY or"),
            ({"charges": [{"job": "x" * 257}]}, "more than 256 characters"),
            ({"end_s": NOON - 1}, "must run forwards"),
            ({"start_s": -5}, "start_time must be a time from 1970"),
        ):
            with pytest.raises(InvalidInputError, match=words):
                await record(stack, **fault)


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("gpu-a100", "gpu-a100"),
        ("größe", "größe"),
        ("+1", "'+1"),
        ("@x", "'@x"),
        ("1e3", "'1e3"),
        ("007", "'007"),
        ("mar-1", "'mar-1"),
        ("TRUE", "'TRUE"),
        ("a;=1+1", "a;'=1+1"),
        ("\t=1", "'\\t=1"),
    ],
)
def test_name_stays_text_in_a_spreadsheet(name, cell):
    assert as_spreadsheet_text(name) == cell


def test_times_are_read_as_ago_or_as_iso():
    assert read_time("1h30m", "--since", 10_000) == 4600
    assert read_time("52w", "--since", 365 * 86_400) == 86_400
    assert read_time("1970-01-02", "--since", 0) == 86_400
    assert read_time("1970-01-02T01:00+01:00", "--since", 0) == 86_400
    for text in ("yesterday", "01/02/2026", "5", "1960-01-01"):
        with pytest.raises(InvalidInputError, match="--since is"):
            read_time(text, "--since", 0)
