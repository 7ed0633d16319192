"""Why work is said to wait while Heliostat is paused, stands back or only watches."""

import time

import pytest

from heliostat.api.autoscaler.v1.autoscaler_pb2 import PauseRequest, ResumeRequest, Status
from heliostat.model.provider import WaitReason
from heliostat.model.reason import Code, Reason
from heliostat.model.write_status import Mode, Pause, WriteStatus
from heliostat.wire.fleet import write_hindrance
from heliostat.wire.times import timestamp
from heliostat.wire.write_status import write_standing
from heliostat.words.troubles import troubles_of
from heliostat_cli.render.status import status_view
from heliostat_telemetry.hub.status_summary import why_work_waits
from tests.services.test_listings import jobs
from tests.services.test_status_in_trouble import printed
from tests.services.test_why_holders import Site
from tests.state import work

IF_IT_ACTED = (
    '; if Heliostat acted, some would still wait: node type "gpu" would be at its maximum of 1 node'
)


@pytest.fixture
def site(stack, gcs):
    stack.config["available_node_types"]["gpu"]["max_workers"] = 1
    stack.write_config()
    return Site(stack, gcs)


def ask_for(site, shape):
    job = site.job(*shape)
    for _ in range(2):
        work.add_task(site.gcs, job, None, shape)
    site.want(2, shape)


def lines(status):
    return [each.remark.lead + each.remark.rest for each in troubles_of(status).pending]


async def test_pause_comes_before_a_maximum_that_only_the_plan_reaches(site, stack):
    async with site.running():
        await stack.peer.call(stack.autoscaler.Pause, PauseRequest())
        await stack.until(stack.status, lambda x: x.standing.HasField("hold"), "the pause")
        ask_for(site, {"GPU": 1})
        ask_for(site, {"TPU": 1})
        status = await stack.until(stack.status, lambda x: len(x.plan.unmet) == 2, "a plan")
        listed = {each.name: each.pending_reason for each in (await jobs(stack)).jobs}
        explained = str(await stack.explain("GPU"))
        history = await stack.until(stack.events, lambda x: "TYPE_MAXIMUM" in str(x), "the event")
        await stack.peer.call(stack.autoscaler.Resume, ResumeRequest())
        await stack.until_states(STARTING=1)
        resumed = await stack.until(stack.status, lambda x: not x.plan.launches, "the next plan")
    why = f"scaling is paused{IF_IT_ACTED}"
    assert f"2 tasks or actors (1 GPU each) wait: {why}" in printed(status_view(status))
    assert (listed["GPU"].code, listed["GPU"].message) == ("PAUSED", why)
    assert "is at its maximum" not in explained + str(history)
    assert "until other work ends" not in explained
    # Resuming would not help this one.
    assert listed["TPU"].code == "NO_TYPE_FITS"
    assert (
        '1 of 2 tasks or actors (1 GPU each) waits: node type "gpu" is at its maximum of 1 node'
    ) in printed(status_view(resumed))


async def test_shadow_mode_leaves_the_wait_to_rays_autoscaler(site, gcs, stack):
    ask_for(site, {"GPU": 1})
    ask_for(site, {"CPU": 4})
    async with stack.running(mirror=gcs.address, mode=Mode.SHADOW):
        status = await stack.until(stack.status, lambda x: x.plan.unmet, "a plan")
        listed = {each.name: each.pending_reason.message for each in (await jobs(stack)).jobs}
    cause = "it is up to Ray's autoscaler to launch nodes"
    assert listed == {
        "GPU": cause + IF_IT_ACTED,
        "CPU": f"{cause}; if Heliostat acted, it would launch nodes",
    }
    assert {each.partition(" wait: ")[2] for each in lines(status)} == set(listed.values())
    assert why_work_waits(status, time.time()).endswith(listed["GPU"])


def status_with(standing, code, message):
    status = Status(healthy=True, standing=write_standing(standing))
    shape = {"kind": "DEMAND_KIND_REQUEST", "description": "{1 GPU}"}
    status.demand.add(count=2, **shape)
    status.plan.unmet.add(count=2, reason={"code": code, "message": message}, **shape)
    return status


def test_other_writer_comes_first_only_if_the_plan_adds_nodes():
    full = 'node type "gpu" is at its maximum of 1 node'
    standing = WriteStatus(exclusion=Reason(Code.OTHER_WRITER, "Ray's autoscaler is running"))
    status = status_with(standing, Code.TYPE_MAXIMUM, full)
    assert lines(status)[0].endswith(f"wait: {full}")
    status.plan.launches.add(node_type="gpu")
    assert lines(status)[0].endswith(f"leaves the cluster to another autoscaler{IF_IT_ACTED}")


@pytest.mark.parametrize("pause", [None, Pause("", 1.0, None)])
def test_no_next_try_is_promised_during_a_pause(pause):
    why = 'node type "gpu" is backed off after a failed launch: no capacity'
    status = status_with(WriteStatus(pause=pause), Code.BACKING_OFF, why)
    later = timestamp(time.time() + 3600)
    for name in ("gpu", "cpu"):
        status.backoffs.add(node_type=name, message="no capacity", retry_time=later)
    hindrance = write_hindrance(WaitReason.UNSCHEDULABLE)
    status.waiting.add(node_type="big", hosts=1, hindrance=hindrance, stall_time=later)
    said = str(troubles_of(status))
    counts = [said.count(x) for x in ("next try", "are tried in", "paused", "no capacity")]
    assert counts == ([0, 0, 1, 1] if pause else [2, 1, 0, 1])
