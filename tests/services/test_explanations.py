"""`Explain` and `WhatIf`."""

import pytest
import yaml

from heliostat.api.autoscaler.v1 import autoscaler_pb2
from heliostat.errors import InvalidInputError, NotFoundError

GPUS = {"request": {"resources_bundle": {"GPU": 1}}, "count": 3}


async def what_if(stack, **fields):
    request = autoscaler_pb2.WhatIfRequest(**fields)
    plan = (await stack.peer.call(stack.autoscaler.WhatIf, request)).plan
    return {each.node_type: each.hosts for each in plan.launches}, plan


async def with_a_busy_gpu_node(stack, still_waiting=()):
    await stack.beat("head", waiting=[(1, {"GPU": 1})], ip="10.0.0.1")
    await stack.until_states(STARTING=1)
    reply = await stack.beat("gpu-1", ip="10.0.0.2")
    await stack.beat("head", waiting=still_waiting, ip="10.0.0.1")
    await stack.until(lambda: stack.explain("gpu-1"), lambda a: len(a.history) == 3, "its history")

    async def latest_plan():
        request = autoscaler_pb2.GetPlanRequest()
        return (await stack.peer.call(stack.autoscaler.GetPlan, request)).plan

    def has_seen_both_heartbeats(plan):
        is_busy = any(each.reason.code == "BUSY" for each in plan.kept)
        return is_busy and not plan.placements and len(plan.unmet) == len(still_waiting)

    await stack.until(latest_plan, has_seen_both_heartbeats, "a plan with the node at work")
    return reply.node_id.hex()


async def test_node_is_explained_from_its_launch_to_after_it_has_gone(stack):
    async with stack.running():
        node_id = await with_a_busy_gpu_node(stack)
        for subject in ("gpu-1", "10.0.0.2", node_id[:8]):
            answer = await stack.explain(subject)
            assert (answer.instance_id, answer.plan.kept[0].reason.code) == ("gpu-1", "BUSY")
        assert (
            answer.history[0].reason.message
            == "for 1 pending task or actor (1 GPU), at 5.00 an hour"
        )
        assert (await stack.explain("10.0.0.1")).plan.kept[0].reason.code == "HEAD"
        del stack.cloud.machines["gpu-1"]
        stack.cloud.targets["gpu"] = 0
        await stack.beat("gpu-1", stopped=True)
        gone = await stack.until(lambda: stack.explain("gpu-1"), lambda a: a.history[3:], "its end")
        assert gone.history[-1].reason.code == "DELETED_BY_OTHERS"
        with pytest.raises(NotFoundError, match="node types are: cpu, gpu, head"):
            await stack.explain("gpus")


async def test_node_type_is_explained_with_only_the_demand_that_it_could_hold(stack):
    stack.config["max_workers"] = 1
    stack.config["provider"]["heliostat"]["load_lag_s"] = 0
    stack.write_config()
    async with stack.running():
        await with_a_busy_gpu_node(stack, [(2, {"GPU": 1}), (1, {"TPU": 1})])
        whole = await stack.until(lambda: stack.explain(""), lambda a: a.plan.unmet[1:], "a plan")
        assert [each.reason.code for each in whole.history] == ["DEMAND"]
        gpu, cpu = await stack.explain("gpu"), await stack.explain("cpu")
    assert [(each.count, each.reason.code) for each in gpu.plan.unmet] == [(2, "TYPE_MAXIMUM")]
    assert (len(gpu.plan.kept), len(gpu.history)) == (1, 1)
    assert [*cpu.plan.unmet, *cpu.plan.kept, *cpu.history] == []


async def test_what_if_plans_with_changes_and_changes_nothing(stack):
    async with stack.running():
        await with_a_busy_gpu_node(stack)
        launches, plan = await what_if(stack, extra_requests=[GPUS])
        assert (launches, plan.price_per_hour, plan.placements[0].count) == ({"gpu": 3}, 15, 3)
        capped = "prices: {cpu: 1, gpu: 5}\nmax_price_per_hour: 10"
        launches, plan = await what_if(stack, extra_requests=[GPUS], policy=capped)
        assert (launches, plan.unmet[0].reason.code) == ({"gpu": 1}, "SPENDING_CAP")
        stack.config["available_node_types"]["big"] = {"resources": {"GPU": 4}}
        stack.config["provider"]["heliostat"]["prices"]["big"] = 6
        config = yaml.safe_dump(stack.config)
        state = {"pending_resource_requests": [GPUS]}
        assert (await what_if(stack, config=config, state=state))[0] == {"big": 1}
        for fields, message in [
            ({"config": "a: ["}, "config, line 1"),
            ({"policy": "price: {}"}, "did you mean 'prices'"),
            ({"extra_requests": [GPUS | {"count": -1}]}, r"extra_requests\[0\].count"),
        ]:
            with pytest.raises(InvalidInputError, match=message):
                await what_if(stack, **fields)
        assert len(stack.cloud.changes) == 1
