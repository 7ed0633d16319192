"""`ListSavings` and what `heliostat savings` prints of it."""

import asyncio
import io

import pytest
from rich.console import Console

from heliostat.api.telemetry.v1 import cost_pb2, cost_pb2_grpc
from heliostat.cost.accounts import Account, Activity, Amount
from heliostat.cost.meter import Period
from heliostat.savings.inputs import LASTING_S
from heliostat.wire.cost import write_period
from heliostat_cli import queries
from heliostat_cli.render.reports import as_data
from heliostat_cli.render.savings import savings_view

HOUR_S = 3600


def shown(answer):
    console = Console(file=io.StringIO(), width=80)
    console.print(savings_view(answer), crop=False)
    return console.file.getvalue()


async def record_idle_minimum(stack, node_type, nodes, hours):
    end_s = (stack.clock() // HOUR_S - 1) * HOUR_S
    amounts = {Account(node_type, Activity.IDLE_MINIMUM, False): Amount(nodes * HOUR_S, 1)}
    starts_s = (end_s - n * HOUR_S for n in range(hours, 0, -1))
    periods = [write_period(Period(each, each + HOUR_S, amounts)) for each in starts_s]
    method = cost_pb2_grpc.CostServiceStub(stack.peer.channel).RecordCost
    await stack.peer.call(method, cost_pb2.RecordCostRequest(periods=periods))


async def with_an_idle_minimum(stack):
    await stack.beat("head")
    await stack.until_states(STARTING=1)
    (machine,) = (await stack.fleet()).instances
    await stack.beat(machine.id, idle_s=30 * HOUR_S)
    await stack.until(stack.status, lambda x: x.cost.idle_per_hour == 5, "the idle node")


@pytest.fixture
def minimum(stack):
    stack.config["available_node_types"]["gpu"]["min_workers"] = 1
    stack.write_config()
    return stack


async def test_minimum_is_listed_once_the_ledger_has_a_day(minimum):
    async with minimum.running() as stack:
        await with_an_idle_minimum(stack)
        early = await queries.savings(stack.peer)
        assert shown(early).startswith("Nothing is worth changing at present.\nNote: ")
        assert early.warnings[-1].endswith("checked once the cost ledger has 24 h")
        await record_idle_minimum(stack, "gpu", 1, 30)
        answer, same = await asyncio.gather(*(queries.savings(stack.peer) for _ in range(2)))
    print(shown(answer))
    (saving,) = as_data(answer)["savings"]
    assert (answer, answer.per_month) == (same, 3650)
    assert (saving["kind"], saving["per_hour"], saving["instance_count"]) == (
        "unused_minimum",
        5,
        1,
    )
    assert '1. 3,650.00 a month: The minimum of type "gpu" keeps 1 node' in shown(answer)
    assert "\n       gpu:\n         min_workers: 0\n" in shown(answer)
    assert [each.partition(" were not checked: ")[0] for each in answer.warnings] == [
        "left-over actors and placement groups"
    ]


async def test_without_ledger_and_holders_the_rest_is_given_once_it_has_lasted(stack):
    async with stack.running(telemetry=False):
        await stack.beat("head", waiting=[(2, {"GPU": 1})])
        await stack.until_states(STARTING=2)
        await stack.beat("head")
        machines = sorted(each.id for each in (await stack.fleet()).instances)

        async def keep_busy(seconds):
            for _ in range(int(seconds // 60)):
                await stack.beat("head")
                for each in machines:
                    await stack.beat(each, available_resources={"CPU": 3, "GPU": 0.5})
                await asyncio.sleep(20)
                stack.skew_s += 40

        await keep_busy(LASTING_S / 2)
        assert not (await queries.savings(stack.peer)).savings
        await keep_busy(LASTING_S)
        answer = await queries.savings(stack.peer)
    print(shown(answer))
    assert [(each.kind, each.per_hour) for each in answer.savings] == [("fewer_nodes", 5)]
    assert [each.partition(" ")[0] for each in answer.warnings] == ["left-over", "minimums,"]
