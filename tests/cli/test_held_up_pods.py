"""What `status`, `top` and `why` show of pods that do not come."""

import re

import pytest
from rich.console import Console

from heliostat.api.autoscaler.v1 import autoscaler_pb2
from heliostat.model.provider import Phase, WaitReason
from heliostat_cli import queries
from heliostat_cli.commands.top.frame import frame
from heliostat_cli.commands.top.watch import Watch
from heliostat_cli.render.status import status_view
from heliostat_cli.render.why import why_view
from tests.cli.test_on_call import explained, printed
from tests.services.stack import Stack

pytestmark = pytest.mark.virtual_time

NO_GPU = (
    "Unschedulable: 0/48 nodes are available: 12 Insufficient nvidia.com/gpu, 3 node(s) had "
    "untolerated taint {node-role.kubernetes.io/control-plane: }, 33 node(s) didn't match Pod's "
    "node affinity/selector. no new claims to deallocate, preemption: 0/48 nodes are available: "
    "12 No preemption victims found for incoming pod, 36 Preemption is not helpful for scheduling."
)
LONG = "llm-inference-production-a100-80gb-spot-us-central1"


@pytest.fixture
def stack(tmp_path):
    return Stack(tmp_path)


def words_of(view):
    text = printed(view)
    assert max(map(len, text.splitlines())) <= 80
    return " ".join(text.split())


async def hold_up(stack, hindrance, detail):
    await stack.beat("head", waiting=[(2, {"GPU": 1}), (1, {"GPU": 1, "CPU": 1})])
    await stack.until_states(STARTING=3)
    for name in stack.cloud.of_type("gpu"):
        stack.cloud.set_phase(name, Phase.PENDING, detail, hindrance)
    return await stack.until(stack.status, lambda s: [x.hosts for x in s.waiting] == [3], "a wait")


@pytest.mark.parametrize(
    ("hindrance", "detail", "state"),
    [
        (WaitReason.UNSCHEDULABLE, NO_GPU, "Unschedulable"),
        (WaitReason.UNSCHEDULABLE, "the pod is not scheduled yet", "Pending"),
        (WaitReason.PROVISIONING, "Karpenter: adding a host", "Unschedulable"),
        (WaitReason.GATED, "behind the gate kueue.x-k8s.io/admission", "SchedulingGated"),
        (WaitReason.IMAGE_PULL, "ImagePullBackOff: Back-off pulling image", "ImagePullBackOff"),
    ],
    ids=lambda value: str(value)[:20],
)
async def test_pod_is_called_what_kubernetes_calls_it(stack, hindrance, detail, state):
    async with stack.running():
        status = await hold_up(stack, hindrance, detail)
        of_pod = await explained(stack, "gpu-1", detail[:20])
        await (watch := Watch(stack.peer, 600)).begin()
    (gpu,) = (each for each in status.node_types if each.name == "gpu")
    assert (gpu.starting, gpu.pending) == (3, 3)
    for text in map(words_of, (status_view(status), frame(watch, Console(width=80).options, 40))):
        assert re.search("Busy Idle Pending Starting .* gpu 0 0 3 0 ", text)
        assert f"3 x gpu {state} for" in text
        assert "3 pending" in text
        assert not re.search("starting|STARTING", text)
    assert words_of(why_view(of_pod)).startswith(f"gpu-1 (gpu) is {state}")


async def test_pod_that_was_never_created_is_pending_and_one_with_a_host_is_starting(stack):
    stack.cloud.makes_machines = False
    async with stack.running():
        await stack.beat("head", waiting=[(2, {"GPU": 1})])
        refused = await stack.until(stack.status, lambda s: s.waiting, "a wait")
        stack.cloud.fill(type("Spec", (), {"hosts_per_replica": lambda _: 1}))
        made = await stack.until(stack.status, lambda s: not s.waiting, "the machines")
    assert re.search("2 pending.*2 x gpu not created for", words_of(status_view(refused)))
    assert "2 starting" in (text := words_of(status_view(made)))
    assert "Idle Starting" in text


@pytest.mark.parametrize("has_fallback", [False, True], ids=["kept", "withdrawn"])
async def test_schedulers_message_is_given_once_after_the_deadline(stack, has_fallback):
    types = stack.config["available_node_types"]
    types["other"] = types["gpu"] | {"max_workers": 4 * has_fallback}
    stack.config["provider"]["heliostat"]["prices"]["other"] = 50
    stack.write_config()
    async with stack.running():
        await hold_up(stack, WaitReason.UNSCHEDULABLE, NO_GPU)
        stack.skew_s += 301
        await stack.beat("head", waiting=[(4, {"GPU": 1}), (2, {"GPU": 1, "CPU": 1})])
        if has_fallback:
            await stack.until(stack.status, lambda s: s.backoffs, "the withdrawal")
        status = await stack.until(
            stack.status,
            lambda s: s.healthy and str(s).count("Insufficient") > 1,
            "the API to repeat it",
        )
        answer = await queries.explain(stack.peer, "")
    del answer.history[:]
    for view in (status_view(status), status_view(status, None), why_view(answer)):
        assert words_of(view).count("Insufficient") == 1
    assert "victims" in words_of(status_view(status, None))
    assert has_fallback or "victims" not in words_of(status_view(status))


def test_why_gives_a_cause_that_two_launches_share_once():
    chain = {"steps": [{"stage": "STAGE_PROVIDER", "reason": {"message": NO_GPU}}]}
    text = words_of(why_view(autoscaler_pb2.ExplainResponse(chains=[chain, chain])))
    assert (text.count("Unschedulable"), text.count("victims"), "as above" in text) == (2, 1, True)


def test_problem_that_is_also_a_hold_and_a_warning_is_given_once():
    cause = "the state service has not answered in time"
    status = autoscaler_pb2.Status(
        problem=f"scaling has stopped: {cause}",
        standing={"mode": "MODE_ACTIVE", "exclusion": {"code": "OTHER_WRITER", "message": cause}},
        warnings=[cause],
    )
    assert words_of(status_view(status)).count(cause) == 1


def test_groups_with_long_names_and_one_cause_share_a_line():
    names = [f"{LONG}-{zone}" for zone in "abcde"]
    status = autoscaler_pb2.Status(
        healthy=True,
        node_types=[
            {
                "name": name,
                "starting": 9,
                "pending": 9,
                "max_workers": 2**31 - 1,
                "configured": True,
            }
            for name in names
        ],
        waiting=[
            {
                "node_type": name,
                "hosts": 9,
                "hindrance": "HINDRANCE_UNSCHEDULABLE",
                "detail": NO_GPU,
            }
            for name in names
        ],
        warnings=["the policy has a price for no group"] * 2,
    )
    text = words_of(status_view(status))
    assert all(f"{name} 9 0+ 0.00" in text for name in names)
    assert "and 3 more types Unschedulable for" in text
    assert (text.count("0/48 nodes are available"), text.count("has a price")) == (1, 1)


async def test_nodes_that_ended_for_one_cause_are_one_warning(stack):
    async with stack.running():
        await stack.beat("head", waiting=[(3, {"GPU": 1})])
        await stack.until_states(STARTING=3)
        for name in ("head", *(pods := list(stack.cloud.of_type("gpu")))):
            await stack.beat(name)
        await stack.until_states(RUNNING=3)
        for name in pods:
            stack.cloud.set_phase(name, Phase.EXITED, "ray exited with code 137 (OOMKilled)")
            await stack.beat(name, stopped=True)
        status = await stack.until(
            stack.status, lambda s: "and 2 more before it" in str(s.warnings), "three losses"
        )
    assert sum(" ended " in each for each in status.warnings) == 1
