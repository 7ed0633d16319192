"""What `status` and `why` print while a type has no capacity, or the provider refuses writes."""

import io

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
        assert f"cpu: withdrawn after 5 min: {WHY}; it may be tried again in" in printed(
            status_view(status)
        )

        async def why(subject):
            return printed(why_view(await stack.explain(subject)))

        await stack.until(
            lambda: why("cpu"), lambda text: "cpu is backed off after" in text, "its back-off"
        )
        await stack.until(
            lambda: why("gpu"), lambda text: "while cpu cannot" in text, "the history"
        )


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
