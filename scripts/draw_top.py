"""Redraw `docs/top.svg`. Run it as `python -m scripts.draw_top`; it takes about a minute.

All four services run for real. The nodes are heartbeats, and the provider is the tests' own.
"""

import asyncio
import importlib
import io
import itertools
import re
import tempfile
import time
from pathlib import Path
from typing import Any

import structlog
from rich.console import Console

from heliostat.model.provider import Phase, WaitReason
from heliostat_cli.commands.top.frame import frame
from heliostat_cli.commands.top.run import WINDOW_S
from heliostat_cli.commands.top.watch import Watch

PICTURE = Path(__file__).resolve().parent.parent / "docs" / "top.svg"
WIDTH, HEIGHT = 100, 32
# For each second, the tasks of 4 CPUs that are running or waiting.
LOAD = [2] * 6 + [9] * 9 + [24] * 15 + [12] * 12 + [18] * 12 + [14] * 6
GPU_TASKS_FROM_S = 48
JOINS_A_SECOND = 2
SPARE_NODES = 2
# Past the idle timeout.
IDLE_S = 61
NO_ROOM = "Unschedulable: 0/12 nodes are available: 12 Insufficient nvidia.com/gpu"


async def play(stack: Any, watch: Watch) -> None:
    joined: list[str] = []
    ended: set[str] = set()
    for second, tasks in enumerate(LOAD):
        booting = (name for name in stack.cloud.of_type("cpu") if name not in {*joined, *ended})
        joined += list(itertools.islice(booting, JOINS_A_SECOND))
        waiting = [(max(tasks - len(joined), 0), {"CPU": 4})]
        waiting += [(3, {"GPU": 1})] * (second >= GPU_TASKS_FROM_S)
        await stack.beat("head", waiting=[each for each in waiting if each[0]])
        for number, name in enumerate(list(joined)):
            idle_s = IDLE_S if number >= tasks + SPARE_NODES else int(number >= tasks)
            if (await stack.beat(name, idle_s=idle_s)).HasField("drain"):
                await stack.beat(name, stopped=True)
                joined.remove(name)
                ended.add(name)
        for name in stack.cloud.of_type("gpu"):
            stack.cloud.set_phase(name, Phase.PENDING, NO_ROOM, WaitReason.UNSCHEDULABLE)
        await asyncio.sleep(1)
        await watch.refresh()


async def draw(folder: Path) -> str:
    # Loaded by name, since the tests have no type annotations to check.
    stack = importlib.import_module("tests.services.stack").Stack(folder)
    stack.config |= {"cluster_name": "training", "max_workers": 40, "upscaling_speed": 10}
    stack.config["provider"]["heliostat"]["prices"] = {"head": 0.19, "cpu": 0.19, "gpu": 3.67}
    stack.write_config()
    async with stack.running():
        watch = Watch(stack.peer, WINDOW_S)
        began_s = time.time()
        await play(stack, watch)
        watch.window_s = round(time.time() - began_s)
    console = Console(file=io.StringIO(), record=True, width=WIDTH, force_terminal=True)
    console.print(frame(watch, console.options, HEIGHT, "q quits"))
    picture = console.export_svg(title="heliostat top", unique_id="top")
    # Rich would have the reader's browser fetch a font.
    picture = re.sub(r"\s*(@font-face \{.*?\}|<!--.*?-->)", "", picture, flags=re.DOTALL)
    return picture.replace("Fira Code, monospace", "DejaVu Sans Mono, Menlo, Consolas, monospace")


if __name__ == "__main__":
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    with tempfile.TemporaryDirectory() as scratch:
        PICTURE.write_text(asyncio.run(draw(Path(scratch))))
