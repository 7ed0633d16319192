"""Reads the holders twice, with nothing else running, and prints what a reading costs."""

import asyncio
import json
import sys
import time

import psutil

from benchmarks.rig.meter import high_water
from heliostat.api.state.v1 import holders_pb2
from heliostat.pacing import Pacer
from heliostat_server import tuning
from heliostat_state.gcs.client import GcsClient
from heliostat_state.gcs.holders.reading import ClusterReader, Reading
from heliostat_state.gcs.holders.usage import sum_usage, write_usage
from heliostat_state.gcs.poller import Poller
from heliostat_state.gcs.tables import Tables

TICK_S = 0.001


async def _longest_stall_s(work: "asyncio.Task[None]") -> float:
    """The most CPU time that the event loop spent between two turns of a timer."""
    longest_s, last_s = 0.0, time.thread_time()
    while not work.done():
        await asyncio.sleep(TICK_S)
        longest_s, last_s = max(longest_s, time.thread_time() - last_s), time.thread_time()
    await work
    return longest_s


async def main(address: str) -> None:
    async with GcsClient(address, read_only=True) as client:
        poller = Poller(client)
        await poller.poll()
        tuning.settle()
        reader = ClusterReader(Tables(client), poller.mirror)
        kept: list[Reading] = []

        async def read(pacer: Pacer) -> None:
            kept[:] = [await reader.read(["team"], pacer)]
            response = holders_pb2.GetUsageByOwnerResponse()
            await write_usage(await sum_usage(kept[0], "team", pacer), response, pacer)
            response.SerializeToString()

        before_bytes = psutil.Process().memory_info().rss
        # The timer's own turns cost CPU, so the stall is taken from the first reading.
        stall_s = await _longest_stall_s(asyncio.create_task(read(Pacer())))
        began_s = time.process_time()
        await read(Pacer())
        found = {
            "cpu_s": time.process_time() - began_s,
            "longest_stall_ms": 1000 * stall_s,
            "added_rss_mb": (high_water(psutil.Process()) - before_bytes) / 1e6,
            "counted": sum(row.count for rows in kept[0].rows.values() for row in rows),
        }
        print(json.dumps(found))


if __name__ == "__main__":
    tuning.share_one_heap()
    asyncio.run(main(sys.argv[1]))
