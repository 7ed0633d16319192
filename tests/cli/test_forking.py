"""A plugin may fork while gRPC is busy, as Ray's `FakeMultiNodeProvider` does for each node."""

import os
import subprocess
import sys

import pytest

from tests.support.programs import ROOT

PROGRAM = """
import asyncio, os, subprocess

from grpc_health.v1 import health_pb2, health_pb2_grpc

from heliostat_cli import main
from heliostat_state.service import StateService
from tests.support.hosting import hosted


def exit_codes():
    # The delay gives gRPC's threads time to start in the child.
    delay = lambda: sum(range(20_000))
    return {subprocess.run(["true"], preexec_fn=delay).returncode for _ in range(300)}


async def fork_during_calls():
    async with hosted(lambda _: [StateService(None)]) as peer:
        check = health_pb2_grpc.HealthStub(peer.channel).Check
        forking = asyncio.create_task(asyncio.to_thread(exit_codes))
        while not forking.done():
            await peer.call(check, health_pb2.HealthCheckRequest())
            await asyncio.sleep(0.002)
    print(forking.result(), os.environ.get("GRPC_ENABLE_FORK_SUPPORT"))


main.app = lambda **_: asyncio.run(fork_during_calls())
main.main()
"""


@pytest.mark.slow
def test_every_forked_child_runs_and_local_nodes_keep_grpcs_default(monkeypatch):
    monkeypatch.delenv("GRPC_ENABLE_FORK_SUPPORT", raising=False)
    # An earlier test may have run `main` in this process, which sets the variable with `putenv`.
    output = subprocess.check_output(
        [sys.executable, "-c", PROGRAM], cwd=ROOT, env=os.environ, text=True
    )
    assert output.splitlines()[-1] == "{0} None"
