"""A Ray driver that runs a job list. Each task or actor sleeps for its run time.

It reads one line of JSON from standard input: the `jobs` file, the `start_s` that their times
count from, and a `log` file in which to note when each job is submitted, starts and ends.
"""

import asyncio
import csv
import json
import os
import sys
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

import ray

from benchmarks.rig.driver_main import report


def note(log: str, event: str, job: int) -> None:
    with Path(log).open("a") as file:
        file.write(json.dumps({"event": event, "job": job, "time_s": time.time()}) + "\n")


def sleep(log: str, job: int, runs_s: float) -> None:
    note(log, "started", job)
    time.sleep(runs_s)
    note(log, "ended", job)


class Sleeper:
    def sleep(self, log: str, job: int, runs_s: float) -> None:
        sleep(log, job, runs_s)


# Ray starts a new worker for every call of a function whose decorator asks for a GPU. That time
# cannot be compressed, so GPUs are asked for in `options`, and Ray then reuses its workers.
task, actor = ray.remote(sleep), ray.remote(Sleeper)


async def run_jobs(rows: Iterable[Mapping[str, str]], start_s: float, log: str) -> None:
    by_id: dict[str, asyncio.Task[None]] = {}

    async def run(job: int, row: Mapping[str, str]) -> None:
        await asyncio.sleep(start_s + float(row["at_s"]) - time.time())
        for earlier in row["after"].split():
            await by_id[earlier]
        needs = {
            "num_cpus": float(row["CPU"]),
            "num_gpus": float(row["GPU"]),
            "memory": float(row["memory"]),
        }
        note(log, "submitted", job)
        if row["kind"] == "actor":
            handle = actor.options(**needs).remote()
            await handle.sleep.remote(log, job, float(row["runs_s"]))
            ray.kill(handle)
        else:
            await task.options(**needs).remote(log, job, float(row["runs_s"]))

    async with asyncio.TaskGroup() as group:
        for job, row in enumerate(rows):
            by_id[row["id"]] = group.create_task(run(job, row))


def main() -> None:
    ray.init(log_to_driver=False)
    # A driver's first submission is slow. This one runs on the head, before the clock starts.
    ray.get(task.options(num_cpus=0).remote(os.devnull, 0, 0))
    report("connected")
    for line in sys.stdin:
        order = json.loads(line)
        rows = csv.DictReader(Path(order["jobs"]).read_text().splitlines())
        asyncio.run(run_jobs(rows, order["start_s"], order["log"]))


if __name__ == "__main__":
    main()
