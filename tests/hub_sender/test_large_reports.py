"""What a large cluster reports fits the hub's limits, and its counts stay right."""

import copy
from collections import Counter

import pytest

from heliostat.api.autoscaler.v1.autoscaler_pb2 import Status
from heliostat.api.telemetry.v1 import cost_pb2
from heliostat.api.telemetry.v1.models_pb2 import ModelRecord
from heliostat.wire.cost import write_range
from heliostat_autoscaler.reporting.truncation import truncated_savings, truncated_status
from heliostat_telemetry.hub.report_checks import read_report
from heliostat_telemetry.hub_sender.model_list import model_list
from tests.hub import rig as hub_rig
from tests.hub_sender.rig import settle, total


def accepted(**parts):
    return read_report(hub_rig.report(**parts).SerializeToString())


def counts(status):
    found = Counter()
    for each in status.node_types:
        found.update(busy=each.busy, starting=each.starting, cost=each.cost_per_hour)
    for each in status.demand:
        found["demand", each.kind] += each.count
    for each in status.plan.unmet:
        found["unmet", each.kind, each.infeasible] += each.count
    found.update(
        waiting=sum(each.hosts for each in status.waiting),
        launched=sum(each.hosts for each in status.plan.launches),
    )
    return found


@pytest.mark.parametrize("text", ["short", "長" * 3000], ids=["many rows", "long texts too"])
def test_status_keeps_its_counts(text):
    reason, rows = {"code": "AT_MAXIMUM", "message": text}, range(2000)
    whole = Status(
        problem=text,
        node_types=[{"name": f"t{n}", "busy": n, "starting": 2, "cost_per_hour": n} for n in rows],
        usage={f"resource-{n}": {"total": 1} for n in rows} | {"CPU": {"total": 8}},
        demand=[{"kind": 1 + n % 2, "description": text, "count": n} for n in rows],
        waiting=[{"node_type": f"t{n}", "hindrance": n % 3, "hosts": 3} for n in rows],
        warnings=[text for _ in rows],
        plan={
            "unmet": [{"kind": 1, "count": n, "infeasible": n < 9, "reason": reason} for n in rows],
            "launches": [{"node_type": f"t{n}", "hosts": 2, "reason": reason} for n in rows],
            "removals": [{"instance_id": f"i-{n}", "reason": reason} for n in rows],
        },
    )
    untouched = copy.deepcopy(whole)
    status = accepted(status=truncated_status(whole)).status
    assert (counts(status), whole) == (counts(whole), untouched)
    assert (status.node_types[0].name, status.usage["CPU"].total) == ("t1999", 8)
    assert f"removals: {2000 - len(status.plan.removals):,}" in status.warnings[-1]


def test_small_status_stays_whole():
    status = hub_rig.status(warnings=["w" * 5000])
    assert truncated_status(status) == status


def test_savings_keep_their_sum_and_whole_commands():
    whole = hub_rig.savings(*range(100, 0, -1))
    whole.omitted = 7
    for each in whole.savings:
        each.steps.add(command="c" * 5000)
    savings = accepted(savings=truncated_savings(whole)).savings
    assert (savings.per_month, len(savings.savings) + savings.omitted) == (whole.per_month, 107)
    assert list(savings.savings) == whole.savings[:12]


def test_models_keep_their_number_and_those_that_need_most():
    model = {"application": "a" * 256, "deployment": "d" * 256, "bundles": [{"count": 1}] * 50}
    records = [ModelRecord(model=model, gpus_at_max=n) for n in range(1000)]
    models = accepted(models=model_list(records)).models
    assert (len(models.records) + models.omitted, models.records[0].gpus_at_max) == (1000, 999)
    assert len(models.records) > 400


@pytest.mark.virtual_time
async def test_hour_with_too_many_jobs_for_one_report_keeps_its_money(site, wire):
    start_s, jobs = hub_rig.hour(), 5000
    work = {"node_type": "cpu", "activity": cost_pb2.ACTIVITY_BUSY}
    names = {"team": "t" * 250, "app": "a" * 250}
    charges = [work | names | {"job": f"{n:0250}", "cost": n} for n in range(jobs)]
    money = sum(range(jobs))
    period = {"range": write_range(start_s, start_s + 60), "entries": [work | {"cost": money}]}
    async with site.hub() as hub, site.sender() as sender:
        await sender.record_cost(period | {"charges": charges})
        await settle()
        assert await total(hub) == money
    (step,) = [each for _, request in wire.sent for each in request.cost_steps]
    assert sum(each.cost for each in step.charges) == money


@pytest.mark.virtual_time
async def test_hub_says_how_many_models_were_left_out(site):
    site.models = list(hub_rig.models(*(f"{n:0256}" for n in range(1000))).records)
    async with site.hub() as hub, site.sender():
        await settle(1)
        found = await hub.cluster("train")
    assert f"no room for {1000 - len(found.models)} of its LLM" in found.status.warnings[0]
