"""The `kubectl patch` that `heliostat savings` prints, against a real API server."""

import asyncio
import os
from pathlib import Path

from heliostat_cli import queries
from tests.kubernetes.manifests import ray_cluster
from tests.kubernetes.scaled_cluster import NAME, cpu_group, gpu_group
from tests.services.test_savings import record_idle_minimum
from tests.support.programs import program
from tests.support.waiting import eventually


async def test_printed_patch_lowers_the_minimum_and_the_pod_goes(scaled, api_server):
    manifest = ray_cluster(NAME, cpu_group(), gpu_group(replicas=1, minReplicas=1))
    async with scaled.scaling(manifest):
        await record_idle_minimum(scaled, "gpu", 1, 30)
        await scaled.until(scaled.status, lambda x: x.healthy, "a plan")

        async def savings():
            return (await queries.savings(scaled.peer)).savings

        (saving,) = await eventually(savings, "the saving")
        path = os.pathsep.join([str(Path(program("kubectl")).parent), os.environ["PATH"]])
        env = {"PATH": path, "KUBECONFIG": str(api_server.kubeconfig()), "HOME": str(scaled.folder)}
        shell = await asyncio.create_subprocess_shell(saving.steps[0].command, env=env)
        assert await shell.wait() == 0
        await scaled.wait(lambda: not scaled.operator.pods("gpu"), "the pod to go")
        assert not await savings()
