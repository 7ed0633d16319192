"""Measures the calls of the web pages while several readers poll, and what they do to the reaction.

Each reader makes every call once in 5 s, as if it had five pages open. Each of 50 jobs runs on a
twenty-fifth of the nodes, and has 100 waiting tasks on record. They have as many actors as there
are nodes, unless `--actors` says otherwise. One more job has an actor on every node.
"""

import argparse
import random
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc

from benchmarks import report
from benchmarks.rig import command
from benchmarks.rig.meter import metered
from benchmarks.rig.waiting import pause, wait_for
from benchmarks.scale.holders import BUSY_PROBES, PAUSES_S
from benchmarks.scale.stage import WARM_UP_S, Stage, percentile, staged
from heliostat.api.autoscaler.v1.autoscaler_pb2 import ExplainRequest, GetStatusRequest
from heliostat.api.autoscaler.v1.autoscaler_pb2_grpc import AutoscalerServiceStub
from heliostat.api.autoscaler.v1.listings_pb2 import ListJobsRequest, ListNodesRequest
from heliostat.errors import HeliostatError

POLL_EVERY_S = 5.0
MAX_CALL_MS = 250
MAX_REACTION_MS = 600


def _calls(stage: Stage, channel: grpc.Channel, largest: str) -> dict[str, Callable[[], object]]:
    """Each returns something false if its answer lacks what a page would show."""
    stub, token = AutoscalerServiceStub(channel), (("authorization", f"Bearer {stage.token}"),)

    def jobs() -> list[str]:
        return [x.name for x in stub.ListJobs(ListJobsRequest(), metadata=token).jobs]

    def nodes() -> list[str]:
        page = stub.ListNodes(ListNodesRequest(), metadata=token)
        return [each.id for each in page.nodes if each.node_type.startswith("cpu")]

    wait_for("the jobs", lambda: largest in jobs())
    names, ids = [each for each in jobs() if each != largest], nodes()
    return {
        "GetStatus": lambda: stub.GetStatus(GetStatusRequest(), metadata=token).status.node_types,
        "ListNodes": nodes,
        "ListJobs": jobs,
        "Explain a node": lambda: (
            stub.Explain(ExplainRequest(subject=random.choice(ids)), metadata=token).holders
        ),
        "Explain a job": lambda: (
            stub.Explain(ExplainRequest(subject=random.choice(names)), metadata=token).work
        ),
        "Explain a job on every node": lambda: (
            stub.Explain(ExplainRequest(subject=largest), metadata=token).work
        ),
    }


@contextmanager
def _polling(stage: Stage, readers: int, largest: str) -> Iterator[dict[str, list[float]]]:
    """Yields each call's times in milliseconds."""
    times_ms, done = defaultdict[str, list[float]](list), threading.Event()

    def poll(reader: int) -> None:
        due_s = time.monotonic() + POLL_EVERY_S * reader / readers
        while not done.wait(due_s - time.monotonic()):
            due_s += POLL_EVERY_S
            for name, call in calls.items():
                began_s = time.monotonic()
                if not call():
                    raise HeliostatError(f"{name} gave an empty answer, so its time says nothing")
                times_ms[name].append(1000 * (time.monotonic() - began_s))

    with (
        grpc.insecure_channel(stage.address, [("grpc.enable_http_proxy", 0)]) as channel,
        ThreadPoolExecutor(readers) as pool,
    ):
        calls = _calls(stage, channel, largest)
        polls = [pool.submit(poll, each) for each in range(readers)]
        try:
            yield times_ms
        finally:
            done.set()
    for each in polls:
        each.result()


def measure(options: argparse.Namespace, seed: int) -> None:
    setting, rows, verdicts, sizes = report.setting(), [], [], []
    for nodes in options.nodes:
        command.progress(f"{nodes:,} nodes")
        with staged(nodes, seed, options.actors or nodes) as stage:
            largest = stage.gcs.actors.add_job_on_every_node()
            stage.buy(1)
            pause(WARM_UP_S)
            with metered(stage.process.pid, sample_s=5) as alone:
                before = stage.reactions_ms(options.samples, PAUSES_S, seed, BUSY_PROBES)
            with (
                _polling(stage, options.readers, largest) as times_ms,
                metered(stage.process.pid, sample_s=5) as polled,
            ):
                during = stage.reactions_ms(options.samples, PAUSES_S, seed, BUSY_PROBES)
        subject = f"{nodes:,} nodes"
        verdicts += [
            report.Verdict(subject, f"{name}, p90", percentile(each, 0.9), MAX_CALL_MS, " ms")
            for name, each in times_ms.items()
        ]
        p99 = percentile(during, 0.99)
        verdicts.append(report.Verdict(subject, "the reaction's p99", p99, MAX_REACTION_MS, " ms"))
        times_ms[f"The reaction, no readers ({alone.cpu_percent:.0f}% CPU)"] = before
        times_ms[f"The reaction, {options.readers} readers ({polled.cpu_percent:.0f}% CPU)"] = (
            during
        )
        rows += [
            [f"{nodes:,}", name, *(f"{percentile(each, x):,.0f} ms" for x in (0.5, 0.9, 1))]
            for name, each in times_ms.items()
        ]
        sizes.append({"nodes": nodes, "times_ms": times_ms})
    table = report.table(["Nodes", "What", "Median", "p90", "Worst"], rows)
    print("\n\n".join([table, setting, report.verdict_list(verdicts)]))
    document = {"setting": setting, "sizes": sizes, "verdicts": [x.as_json() for x in verdicts]}
    command.write_json(options.json, document)
