"""A real hub with a history of costs, whose running clusters go on reporting."""

import asyncio
import contextlib
import random
import time
import uuid
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path

from benchmarks.hub import fleet_history, history, load, reports
from benchmarks.hub.hub_process import running_hub
from benchmarks.rig import command
from benchmarks.rig.waiting import wait_for
from benchmarks.web.site import Server
from heliostat.api.hub.v1 import report_pb2
from heliostat.api.telemetry.v1.telemetry_pb2 import EVENT_KIND_LAUNCH
from heliostat.cost.steps import HOUR_S
from heliostat.storage import open_database
from heliostat.wire.times import seconds
from heliostat_telemetry.event_store import Retention
from heliostat_telemetry.hub.ledger.store import HubLedger
from heliostat_telemetry.hub.report_store import Arrival, ReportStore
from heliostat_telemetry.hub.schema import FILE_NAME, MIGRATIONS

TIMELINE_S = 3 * HOUR_S
LAUNCH_EVERY = 5


class _Sender(reports.Cluster):
    """A cluster of the history, whose ledger goes on from there."""

    def __init__(self, number: int, past: fleet_history.Cluster) -> None:
        super().__init__(number)
        self.info, self._past = past.info, past
        self._ledger_id = fleet_history.report(past, []).ledger_id

    def usual_report(self) -> report_pb2.ReportRequest:
        report = super().usual_report()
        report.status.last_good_round_time.CopyFrom(report.send_time)
        report.ClearField("models")
        if self._reports % LAUNCH_EVERY == 0:
            report.events[0].kind, report.events[0].count = EVENT_KIND_LAUNCH, 1
            report.events[0].decision_id = uuid.uuid4().hex
        if not self.progress.last_event_id:
            report.savings.CopyFrom(reports.SAVINGS)
            report.models.SetInParent()
            if self.info.owner_kind == "RayService":
                model = {"application": "default", "deployment": "LLMServer:chat"}
                report.models.records.add(model=model, live=True)
        return report

    def _step(self, start_s: float, now_s: float) -> report_pb2.CostStep:
        so_far, chance = replace(self._past, end_s=now_s), random.Random(self.info.uid)
        return fleet_history.step(so_far, int(start_s), HOUR_S, chance)


def _add_timeline(store: ReportStore, sender: _Sender, now_s: float) -> None:
    """The reports of its last hours, without their costs."""
    for ago_s in range(TIMELINE_S, 0, -int(load.INTERVAL_S)):
        report = sender.usual_report()
        for field in ("cost_steps", "explanations"):
            report.ClearField(field)
        times = (report.send_time, report.status.last_good_round_time)
        for each in (*times, *(event.time for event in report.events)):
            each.FromSeconds(int(now_s - ago_s))
        store.store(report, Arrival(seconds(report.send_time), load.INTERVAL_S))


@contextlib.asynccontextmanager
async def reporting_hub(
    folder: Path, live: int, ended: int, days: int
) -> AsyncIterator[tuple[Server, str, load.Observed]]:
    """Also yields the uid of the cluster whose pages to open, and how the reports fare."""
    now_s = time.time()
    clusters = list(fleet_history.clusters(ended, live, now_s, random.Random(0), days))
    senders = [_Sender(*each) for each in enumerate(clusters[ended:])]
    shown, _ = min(zip(senders, clusters[ended:], strict=True), key=lambda each: each[1].start_s)
    command.progress(f"Storing {days} days of costs of {len(clusters):,} clusters")
    with open_database(folder / FILE_NAME, MIGRATIONS, central=True) as database:
        history.fill(database, clusters, now_s)
        history.turns(lambda: HubLedger(database).compact(now_s))
        with database:
            _add_timeline(ReportStore(database, HubLedger(database), Retention()), shown, now_s)
    with running_hub(folder) as hub:
        async with (reporting := load.Load(hub, senders)).running():
            command.progress(f"Waiting for {live:,} clusters to report")
            await asyncio.to_thread(
                wait_for, "the reports", lambda: all(x.progress.last_event_id for x in senders)
            )
            reporting.observed = load.Observed()
            server = Server(hub.env, hub.security.token or "", [f"--hub={hub.address}"])
            yield server, shown.info.uid, reporting.observed
