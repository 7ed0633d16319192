"""The examples for a hub in docs/api.md run as they are written."""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

from tests.cli.processes import environment
from tests.clients.test_pages import blocks
from tests.hub.rig import TOKEN, HubProcess, hour, report, status, step
from tests.support.programs import program


def test_python_and_grpcurl_examples(tmp_path):
    async def fill(hub):
        async with hub.client() as client:
            steps = [step(hour(), 3, 1, team="vision")]
            await client.report(report(status=status(), cost_steps=steps))

    (_, python), (shell,) = blocks("api.md", "python"), blocks("api.md", "sh")
    path = os.pathsep.join([str(Path(program("grpcurl")).parent), os.environ["PATH"]])
    with HubProcess(tmp_path) as hub:
        asyncio.run(fill(hub))
        options = {"env": environment(hub.env | {"TOKEN": TOKEN, "PATH": path}), "text": True}
        printed = subprocess.check_output([sys.executable, "-c", python], **options)
        command = shell.replace("hub.example.com:7464", hub.address)
        answer = subprocess.check_output(["bash", "-c", command], cwd=hub.ca_file.parent, **options)
    assert printed.splitlines() == ["train 2 ", "vision 4.0"]
    rows = {each["name"]: each["cost"] for each in json.loads(answer)["groups"]}
    assert rows == {"vision": 3, "(idle)": 1}
