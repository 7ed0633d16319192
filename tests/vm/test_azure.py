"""Ray's own Azure plugin, on fake clients."""

import asyncio
import threading

import pytest

from heliostat_instances.providers.factory import make_source
from heliostat_instances.providers.ray_plugin import launches
from heliostat_instances.providers.ray_plugin.cloud import launch_hash
from tests.providers.contract import observe_until, settled, targets
from tests.support.waiting import eventually
from tests.vm.azure_clients import Azure, deployment_error
from tests.vm.site import ask, polls


@pytest.fixture
def cloud(quick_polls, monkeypatch):
    return Azure(monkeypatch)


def add_stopped(cloud, folder, count):
    config = make_source(folder / "cluster.yaml", None, None).initial
    tags = {"ray-node-type": "worker", "ray-user-node-type": "small"}
    for _ in range(count):
        cloud.add(tags | {"ray-launch-config": launch_hash(config, "small")}, "deallocated")


@pytest.mark.parametrize("code", ["AllocationFailed", "OverconstrainedZonalAllocationRequest"])
async def test_refusal_deep_in_a_long_error_is_recognised_and_shown(cloud, cloud_provider, code):
    cloud.refusal = deployment_error(code, "Allocation failed in this zone. " + "Read more. " * 60)
    assert " ".join(str(cloud.refusal).split()).index(code) > 500
    await ask(cloud_provider, small=1)
    seen = await observe_until(cloud_provider, lambda seen: seen.refused, "the refusal")
    shown = seen.delays["small"]
    assert code in shown
    assert "Allocation failed in this zone" in shown
    assert len(shown) <= 500


async def test_other_long_error_shows_its_innermost_cause(cloud, cloud_provider):
    cloud.refusal = deployment_error("OSProvisioningTimedOut", "The OS did not come up in time.")
    await ask(cloud_provider, small=1)
    seen = await observe_until(
        cloud_provider, lambda seen: "DeploymentFailed" in seen.delays["small"], "the failure"
    )
    assert "OSProvisioningTimedOut" in seen.delays["small"]
    assert not seen.refused


async def test_calls_at_once_never_take_the_same_stopped_vm(cloud, cloud_provider, tmp_path):
    add_stopped(cloud, tmp_path, 25)
    cloud.finishes = threading.Semaphore(0)
    await ask(cloud_provider, small=40)
    await eventually(lambda: len(cloud.started) == 2, "both calls to start a VM")
    assert len(set(cloud.started)) == 2
    cloud.release()
    assert targets(await settled(cloud_provider, small=40)) == {"small": 40}
    assert (len(cloud.started), cloud.deployed) == (25, [15])


async def test_deployment_is_not_given_up_while_the_plugin_waits_for_it(
    cloud, cloud_provider, monkeypatch
):
    monkeypatch.setattr(launches, "CALL_TIMEOUT_S", 0)
    cloud.finishes = threading.Semaphore(0)
    await ask(cloud_provider, small=1)
    await eventually(lambda: cloud.deployed, "the deployment")
    assert (await polls(cloud_provider, cloud)).delays == {
        "small": "the cloud has been asked for the machine"
    }
    cloud.release()
    await settled(cloud_provider, small=1)


async def test_call_is_not_given_up_while_its_vms_keep_starting(
    cloud, cloud_provider, tmp_path, monkeypatch
):
    timeouts, ends_within = asyncio.Queue(), launches.threads.ends_within

    async def on_request(call, timeout_s):
        if timeout_s is not None and timeout_s > launches.CALL_TIMEOUT_S:
            await timeouts.get()
            return call.done()
        return await ends_within(call, timeout_s)

    async def delay_after_a_timeout():
        timeouts.put_nowait(None)
        return (await polls(cloud_provider, cloud)).delays["small"]

    monkeypatch.setattr(launches.threads, "ends_within", on_request)
    add_stopped(cloud, tmp_path, 2)
    cloud.finishes = threading.Semaphore(1)
    await ask(cloud_provider, small=2)
    await settled(cloud_provider, small=1)
    assert await delay_after_a_timeout() == "the cloud has been asked for the machine"
    assert await delay_after_a_timeout() == "the launch call has not returned in 25 min"
