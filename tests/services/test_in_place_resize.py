"""The services grow a node in place, and launch one where that fails."""

import asyncio
import json

import pytest
import yaml

from heliostat.api.telemetry.v1 import telemetry_pb2
from heliostat.errors import NotFoundError, RefusedError, UnavailableError
from heliostat.model.provider import ObservedInstance, Phase, ResizeProgress
from heliostat.model.write_status import Mode
from tests.kubernetes.manifests import group, ray_cluster
from tests.services.stack import apply, plan
from tests.state.stand_in import WORKER, node
from tests.support.fake_provider import FakeProvider
from tests.support.values import GIB, fixed
from tests.support.waiting import eventually

LIMITS = {"max-cpu": 4, "max-memory": "8Gi", "resize-timeout": 20}
LARGEST = fixed({"CPU": 4, "memory": 8 * GIB})


class Pods:
    """The provider's side of a resize, which stays under way until `is_done` is set."""

    def __init__(self):
        self.records, self.is_done, self.failure, self.calls = {}, False, None, 0

    async def resize(self, instance_id, node_id, limits, resize_node):
        self.calls += 1
        if self.failure:
            raise self.failure
        if self.is_done:
            await resize_node(LARGEST)
        self.records[instance_id] = ResizeProgress(not self.is_done)
        return ResizeProgress(not self.is_done, LARGEST)


@pytest.fixture
def pods(stack, gcs):
    """One busy pod of 1 CPU."""
    pods, annotations = Pods(), {"ray.io/ippr": json.dumps({"groups": {"small": LIMITS}})}
    manifest = ray_cluster("demo", group("small"), annotations=annotations)
    stack.write_config(yaml.safe_dump(manifest))
    stack.cloud.machines["pod"] = ObservedInstance("pod", "small", Phase.UP, stack.clock())
    stack.cloud.targets["small"] = 1
    worker = node(WORKER, CPU=1, memory=GIB)
    worker.instance_id, worker.ray_node_type_name = "pod", "small"
    worker.available_resources["CPU"] = 0
    gcs.state.node_states.append(worker)

    class Provider(FakeProvider):
        resize = staticmethod(pods.resize)

        def resizes(self):
            return pods.records

    stack.provider = Provider
    return pods


def want_a_cpu(gcs):
    gcs.state.pending_resource_requests.add(count=1).request.resources_bundle["CPU"] = 1


def cpus(gcs):
    return gcs.state.node_states[1].total_resources["CPU"]


async def history(stack, length):
    async def probe():
        events = await stack.events(kind=telemetry_pb2.EVENT_KIND_RESIZE)
        return events if len(events) == length else None

    return await eventually(probe, f"{length} events")


async def test_node_grows_once_the_pod_has_and_why_tells_the_story(stack, gcs, pods):
    want_a_cpu(gcs)
    async with stack.running(mirror=gcs.address):
        await asyncio.sleep(15)
        assert [each.code for each in (await stack.status()).plan.notes] == ["RESIZING"]
        assert "grows pod in place" in str((await stack.explain("")).chains)
        assert cpus(gcs) == 1

        pods.is_done = True
        decision, outcome = await history(stack, 2)
        assert (decision.reason.code, outcome.reason.code, cpus(gcs)) == ("DEMAND", "RESIZED", 4)
        for subject in ("pod", decision.decision_id):
            assert "decided to grow the node to {4 CPU" in str(
                (await stack.explain(subject)).chains
            )
    assert not stack.cloud.changes


@pytest.mark.parametrize(
    ("failure", "said"),
    [
        (RefusedError("exceeded quota"), "exceeded quota"),
        (UnavailableError("the API is down"), "the API is down"),
        (None, "this version of Ray cannot resize a node"),
    ],
)
async def test_node_is_launched_if_the_pod_cannot_grow(stack, gcs, pods, failure, said):
    pods.failure, gcs.like_ray_2_47 = failure, failure is None
    want_a_cpu(gcs)
    async with stack.running(mirror=gcs.address):
        await eventually(lambda: stack.cloud.targets["small"] == 2, "the launch", 60)
        (note,) = (await stack.status()).plan.notes
        assert (note.code, said in note.message) == ("CANNOT_RESIZE", True)
        await asyncio.sleep(30)
        assert said in (await history(stack, 2))[1].reason.message
    assert bool(pods.calls) == bool(failure)


async def test_resize_that_another_began_is_finished_but_not_during_a_pause(stack, gcs, pods):
    pods.records["pod"] = ResizeProgress(is_under_way=True)
    async with stack.running(mirror=gcs.address):
        await eventually(lambda: pods.calls, "the resize to be taken up")
        await stack.pause_instances()
        pods.is_done = True
        await asyncio.sleep(10)
        assert cpus(gcs) == 1
        await stack.resume_instances()
        await eventually(lambda: cpus(gcs) == 4, "the node to grow")


async def test_pod_whose_record_shows_a_failure_is_not_asked_again(stack, gcs, pods):
    pods.records["pod"] = ResizeProgress(obstacle="Pod resize timed out")
    async with stack.running(mirror=gcs.address):
        await asyncio.sleep(5)
        want_a_cpu(gcs)
        await eventually(lambda: stack.cloud.targets["small"] == 2, "the launch")
    assert not pods.calls


async def test_shadow_mode_plans_a_resize_and_touches_nothing(stack, gcs, pods):
    pods.records["pod"] = ResizeProgress(is_under_way=True)
    want_a_cpu(gcs)
    async with stack.running(mirror=gcs.address, mode=Mode.SHADOW):
        await asyncio.sleep(10)
        assert (await stack.status()).plan.resizes
    assert (pods.calls, gcs.writes) == (0, [])


async def test_apply_plan_checks_a_resize_and_then_records_nothing(stack, gcs, pods):
    async def resize(request_id, name, **fields):
        request = await plan(stack, request_id, resizes=[{"instance_id": name}], **fields)
        request.launches.add(node_type="small", hosts=1)
        return await apply(stack, request)

    async with stack.running(mirror=gcs.address, autoscaler=False):
        await stack.until_states(RUNNING=1)
        with pytest.raises(NotFoundError, match="no instance 'other'"):
            await resize("a", "other")
        await stack.until_states(RUNNING=1)
        await resize("b", "pod")
        await stack.until_states(RUNNING=1, STARTING=1)
        with pytest.raises(RefusedError, match="already growing"):
            await resize("c", "pod")
        with pytest.raises(RefusedError, match="STARTING"):
            await resize("d", "small-1")
        assert (await resize("e", "pod", allow_partial=True)).skipped_instance_ids == ["pod"]
