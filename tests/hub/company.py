"""A real hub, filled with the clusters of a small company, for the tests of its clients."""

import asyncio
import contextlib
import functools
import time

import pytest

from heliostat.api.autoscaler.v1 import savings_pb2
from heliostat.api.hub.v1 import hub_pb2, report_pb2
from heliostat.api.telemetry.v1 import telemetry_pb2
from heliostat.explain.clock_marks import pack
from heliostat.wire.hub_words import SILENT
from tests.hub.rig import (
    DAY_S,
    HubProcess,
    event,
    explanations,
    hour,
    info,
    report,
    running_hub,
    savings,
    status,
    step,
)
from tests.support.waiting import eventually

HOSTILE = "=[red]a\x1b[2J\nb"
SPELT_OUT = r"=[red]a\x1b[2J\nb"
READER = "the-search-teams-token"

TRAIN = info("train-llama-x7k2p", "vision", owner_kind="RayJob", owner_name="train-llama")
CHAT = info("chat-raycluster-9fj2d", "search", owner_kind="RayService", owner_name="chat")
NOTEBOOKS = info("notebooks", "research", team="science")
LOST = info(
    "sweep-42-m4c8q", "research", owner_kind="RayJob", owner_name="sweep-42", team="science"
)
FORGOTTEN = info("forgotten", "research")
FIRST_ETL = info("etl", "vision", uid="11111111-aaaa")
SECOND_ETL = info("etl", "vision", uid="22222222-bbbb")
ODD = info(HOSTILE, "odd", team=HOSTILE, owner_kind="RayJob", owner_name=HOSTILE)
EMPTY = info("empty", "quiet")

NO_GPU = 'node type "a100" is at its maximum of 4 nodes'
NO_PATCH = "the API server refused to patch the RayCluster: rayclusters.ray.io is forbidden"
PATCH = "kubectl -n search patch raycluster chat-raycluster-9fj2d --type=json -p '[]'"


@contextlib.contextmanager
def company_hub(folder):
    state = folder / "state"
    asyncio.run(earlier(state, 10 * DAY_S, lambda: _report(FORGOTTEN, 1, 1), goes_silent=True))
    asyncio.run(earlier(state, 1800, _lost, goes_silent=True))
    asyncio.run(earlier(state, 1200, _waiting, goes_silent=False))
    (budgets := folder / "budgets.yaml").write_text("monthly: {vision: 10, search: 1000000}")
    (readers := folder / "readers.yaml").write_text(
        f"readers: [{{name: search, token: {READER}, namespaces: [search]}}]"
    )
    flags = "--report-interval", 3600, "--budgets", budgets, "--readers", readers
    with HubProcess(folder, *flags) as hub:
        asyncio.run(send(hub, _reports()))
        yield hub


async def send(hub, reports):
    async with hub.client() as client:
        for each in reports:
            await client.report(each)


async def earlier(state_dir, ago_s, make_report, *, goes_silent):
    """Runs the hub with its clock set back, to take one report."""
    now, interval_s = time.time, 0.1 if goes_silent else 3600
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("time.time", lambda: now() - ago_s)
        async with running_hub(state_dir, report_interval_s=interval_s) as hub:
            # gRPC works out a deadline by that clock too.
            call = functools.partial(hub.peer.call, timeout_s=ago_s + 60)
            await call(hub.stub.Report, sent := make_report())

            async def is_silent():
                request = hub_pb2.GetHubClusterRequest(cluster=sent.cluster.uid)
                return (await call(hub.stub.GetHubCluster, request)).cluster.condition == SILENT

            if goes_silent:
                await eventually(is_silent, "the cluster to go silent")


def _lost():
    return _report(LOST, 12.5, 3, cost_steps=[step(hour(), 8, team="science")])


def _waiting(**parts):
    work = {"kind": "DEMAND_KIND_REQUEST", "description": "{8 GPU}", "count": 6}
    unmet = work | {"reason": {"message": NO_GPU}}
    waits = {"demand": [work], "plan": {"summary": {"message": "work waits"}, "unmet": [unmet]}}
    return _report(TRAIN, 131.2, 5, waits, **parts)


def _report(cluster, per_hour, nodes, more=None, **parts):
    usual = {
        "cluster_name": cluster.name,
        "provider_type": "kuberay",
        "plan": {"summary": {"message": "nothing waits, and no node can go"}},
    }
    return report(cluster, status=status(per_hour, nodes, **usual | (more or {})), **parts)


def _saving(per_month, *steps, summary="2 nodes are kept for a minimum that nothing uses"):
    saving = {"summary": summary, "per_month": per_month, "steps": steps}
    return savings_pb2.ListSavingsResponse(savings=[saving], per_month=per_month)


def _deployment(name):
    model = {"application": "chat", "deployment": name, "gpu_type": "H100", "gpus_per_replica": 4}
    model |= {"autoscaling": {"min_replicas": 1, "max_replicas": 3}}
    return report_pb2.ModelList(records=[{"model": model, "live": True}])


def _removal(message):
    """Every cluster has the same ids for it."""
    kind, fields = telemetry_pb2.EVENT_KIND_REMOVAL, {"instance_id": "worker-1", "node_type": "cpu"}
    return event("removal", time.time() - 60, message, kind=kind, decision_id="d" * 32, **fields)


def _reports():
    launch = event("launch", time.time() - 600, node_type="a100", count=4, decision_id="a" * 32)
    yield _waiting(
        events=[launch, _removal("idle for 60 s")],
        cost_steps=[step(hour(), 100, 20, team="vision", job="train-llama")],
    )
    yield _report(
        CHAT,
        48,
        3,
        cost_steps=[step(hour(), 40, 8, team="search", job="serve")],
        events=[_removal("idle for 60 s")],
        models=_deployment("LLMServer:llama-70b"),
        explanations=pack(explanations(["tune"], ["cpu-1"])),
        savings=_saving(
            900,
            {"text": "Lower the minimum of the running cluster:", "command": PATCH},
            {"text": "End the pause:", "command": "heliostat resume"},
        ),
    )
    yield _report(NOTEBOOKS, 3.1, 2, {"problem": NO_PATCH}, savings=savings(20))
    yield _report(
        FIRST_ETL,
        2,
        2,
        cost_steps=[step(hour(3), 5, team="vision")],
        models=_deployment("LLMServer:retired"),
        savings=_saving(
            5000,
            {"text": "Lower it now:", "command": "kubectl -n vision patch raycluster etl"},
            {"text": "Lower it in the manifest:", "config": "minReplicas: 0"},
        ),
        goodbye=True,
    )
    yield _report(SECOND_ETL, 2, 2, cost_steps=[step(hour(), 7, team="vision")], goodbye=True)
    yield _report(
        ODD,
        1,
        1,
        {"problem": HOSTILE},
        cost_steps=[step(hour(), 1, team=HOSTILE, job=HOSTILE)],
        events=[event("launch", message=HOSTILE, node_type=HOSTILE)],
        models=_deployment(HOSTILE),
        savings=_saving(1, {"text": HOSTILE, "command": HOSTILE}, summary=HOSTILE),
    )
    yield _report(EMPTY, 0, 1, savings=savings())
