"""Ray's own programs, run against a private head or against us."""

import asyncio
import contextlib
import sys

from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb
from heliostat_state.gcs.client import GcsClient


async def run_python(env, *arguments):
    """Return the exit status and all the output."""
    child = await asyncio.create_subprocess_exec(
        sys.executable,
        *arguments,
        env=env,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    try:
        output, _ = await asyncio.wait_for(child.communicate(), 120)
    finally:
        with contextlib.suppress(ProcessLookupError):
            child.kill()
    return child.returncode, output.decode()


async def ray_status(env, address, *flags):
    # With the flag in its own environment, the CLI would not ask the server for it.
    env = {name: value for name, value in env.items() if name != "RAY_enable_autoscaler_v2"}
    command = ("-m", "ray.scripts.scripts", "status", "--address", address, *flags)
    code, output = await run_python(env, *command)
    assert code == 0, output
    return output


async def request_resources(head, arguments):
    program = (
        f"import ray.autoscaler.sdk as sdk, ray; ray.init(); sdk.request_resources({arguments})"
    )
    code, output = await run_python(head.env, "-c", program)
    assert code == 0, output


async def read_directly(head):
    """What the GCS itself holds, without the service in between."""
    async with GcsClient(head.address) as client:
        return await client.send(
            client.autoscaler.GetClusterStatus, ray_pb.GetClusterStatusRequest()
        )
