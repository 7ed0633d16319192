"""What `status` and `why` print while a type has no capacity, or the provider refuses writes."""

import io
import re

from rich.console import Console

from heliostat.errors import RefusedError
from heliostat.model.provider import Phase, WaitReason
from heliostat_cli.render.status import status_view
from heliostat_cli.render.why import why_view
from tests.support.fake_provider import FakeProvider
from tests.support.waiting import eventually

WHY = "0/9 nodes are available"
WORK = [(1, {"CPU": 4})]


def printed(view):
    console = Console(file=io.StringIO(), width=240)
    console.print(view)
    return console.file.getvalue()


async def test_waiting_host_and_then_the_fall_back_are_explained(stack):
    async with stack.running():
        await stack.beat("head", waiting=WORK)
        (pod,) = await eventually(lambda: stack.cloud.of_type("cpu"), "a machine")
        stack.cloud.set_phase(pod, Phase.PENDING, WHY, WaitReason.UNSCHEDULABLE)
        status = await stack.until(stack.status, lambda s: s.waiting, "a waiting host")
        assert f"(other types that fit are tried in 5 min): {WHY}" in printed(status_view(status))

        await stack.jump_clock(301)
        await stack.beat("head", waiting=WORK * 2)
        status = await stack.until(stack.status, lambda s: s.backoffs, "the fall-back")
        assert re.search(
            rf'"cpu" \(next try in .+\): the launch was cancelled after 5 min: {WHY}',
            printed(status_view(status)),
        )

        async def why(subject):
            return printed(why_view(await stack.explain(subject)))

        await stack.until(
            lambda: why("cpu"), lambda text: '"cpu" is backed off' in text, "its back-off"
        )
        await stack.until(
            lambda: why("gpu"), lambda text: 'while node type "cpu" cannot' in text, "the history"
        )


async def test_back_off_and_its_cause_are_given_once_beside_the_work_that_waits(stack):
    work = [(2, {"GPU": 1})]
    async with stack.running():
        await stack.beat("head", waiting=work)
        await stack.until_states(STARTING=2)
        for name in (pods := stack.cloud.of_type("gpu")):
            await stack.beat(name)
        await stack.until_states(RUNNING=2)
        for name in pods:
            stack.cloud.set_phase(name, Phase.EXITED, "OOMKilled")
        await stack.until(stack.status, lambda s: s.backoffs, "the back-off")
        for name in pods:
            await stack.beat(name, stopped=True)
        status = await stack.until(
            stack.status, lambda s: s.plan.unmet and "OOMKilled" in str(s.warnings), "the losses"
        )
        text = printed(status_view(status))
    assert re.search(
        r'2 tasks or actors \(1 GPU each\) wait: node type "gpu" is backed off after a failed '
        r"launch \(next try in \d s\): .*OOMKilled\n",
        text,
    )
    assert re.search(r"Warning: gpu-\d .* ended .*\(the cause is above\)", text)
    assert [text.count(each) for each in ("OOMKilled", "next try", "failed")] == [1, 1, 1]


async def test_work_beyond_a_maximum_is_counted_and_an_estimated_price_is_marked(stack):
    stack.config["available_node_types"]["gpu"]["max_workers"] = 3
    stack.config["provider"]["heliostat"]["prices"] = {"head": 0, "gpu": 5}
    stack.write_config()
    async with stack.running():
        await stack.beat("head", waiting=[(14, {"GPU": 1})])
        status = await stack.until(stack.status, lambda s: s.plan.unmet, "the maximum")
    text = printed(status_view(status))
    assert (
        '11 of 14 tasks or actors (1 GPU each) wait: node type "gpu" is at its maximum of 3 nodes'
    ) in text
    types = {each.name: each for each in status.node_types}
    assert not types["cpu"].HasField("price_per_hour")
    assert not types["gpu"].HasField("estimated_price_per_hour")
    assert re.search(r"^cpu .* \*0\.20 +0\.00$", text, re.MULTILINE)
    assert re.search(r"^gpu .* 5\.00 ", text, re.MULTILINE)
    assert "* marks an estimate" in text


async def test_provider_that_refuses_every_write_is_unhealthy_until_one_succeeds(
    stack, monkeypatch
):
    async def forbidden(*_):
        raise RefusedError("403")

    async with stack.running():
        with monkeypatch.context() as patch:
            patch.setattr(FakeProvider, "apply", forbidden)
            await stack.beat("head", waiting=WORK)
            status = await stack.until(stack.status, lambda s: "403" in s.problem, "the refusal")
        assert not status.healthy
        await stack.until(stack.status, lambda s: s.healthy, "a write to succeed")
