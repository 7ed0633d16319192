"""Time a hub's cost queries over 90 days of a company's clusters.

The hub's own code stores the history, a day at a time. A real hub then answers each query over TLS.
The peer is the same query code without the rollups, so that it reads each cluster's own rows. It
runs in this process, and pays for no RPC. A MB is a million bytes. Peak memory needs Linux.
"""

import argparse
import asyncio
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks import report
from benchmarks.hub import fleet_history
from benchmarks.hub.fleet_history import DAYS, Cluster
from benchmarks.hub.hub_process import Hub, running_hub
from benchmarks.rig import command
from heliostat.api.telemetry.v1.cost_pb2 import GetCostRequest
from heliostat.api.telemetry.v1.cost_pb2_grpc import CostServiceStub
from heliostat.cost.steps import DAY_S, HOUR_S
from heliostat.errors import HeliostatError
from heliostat.storage import Database, open_database
from heliostat.wire.cost import read_group_by, read_step
from heliostat.wire.times import timestamp
from heliostat_telemetry.cost_request import read_query
from heliostat_telemetry.event_store import Retention
from heliostat_telemetry.hub.ledger.cost_query import CostQuery
from heliostat_telemetry.hub.ledger.store import HubLedger
from heliostat_telemetry.hub.report_store import Arrival, ReportStore
from heliostat_telemetry.hub.schema import FILE_NAME, MIGRATIONS
from heliostat_telemetry.hub.selection import Selection

MAX_BY_TEAM_S = 1.0
MAX_MEMORY_MB = 512
TABLE_ROWS = 40


def fill(database: Database, clusters: list[Cluster], now_s: float) -> None:
    """The hours of one day too many are left, for the compaction to merge."""
    ledger, rng = HubLedger(database), random.Random(1)
    reports = ReportStore(database, ledger, Retention())
    by_day = defaultdict(list)
    for each in clusters:
        for day in range(int(each.start_s // DAY_S), int(each.end_s // DAY_S) + 1):
            by_day[day * DAY_S].append(each)
    for day_s, running in sorted(by_day.items()):
        step_s = DAY_S if day_s < ledger.hourly_from_s(now_s) - DAY_S else HOUR_S
        with database:
            for each in running:
                steps = [
                    fleet_history.step(each, at_s, step_s, rng)
                    for at_s in range(day_s, day_s + DAY_S, step_s)
                    if each.start_s - step_s < at_s < each.end_s
                ]
                ends = each.end_s < min(now_s, day_s + DAY_S)
                arrival = Arrival(min(each.end_s, day_s + DAY_S), interval_s=DAY_S)
                reports.store(fleet_history.report(each, steps, goodbye=ends), arrival)


def timed(work: Callable[[], object]) -> float:
    began_s = time.perf_counter()
    work()
    return time.perf_counter() - began_s


def turns(work: Callable[[], bool]) -> list[float]:
    """How long each call took, until one said that there is no more to do."""
    times_s, has_more = [], True
    while has_more:
        began_s = time.perf_counter()
        has_more = work()
        times_s.append(time.perf_counter() - began_s)
    return times_s


def storing_ms(database: Database, clusters: list[Cluster], now_s: float) -> dict[str, float]:
    """Each running cluster sends its present hour again, 15 s longer. The commit is left out."""
    ledger, rng, times_s, rows = HubLedger(database), random.Random(2), [], []
    reports = ReportStore(database, ledger, Retention())
    with database:
        for each in (each for each in clusters if each.end_s == now_s):
            key, later = reports.key_of(each.info) or 0, replace(each, end_s=now_s + 15)
            sent = fleet_history.step(later, int(now_s // HOUR_S * HOUR_S), HOUR_S, rng)
            began_s = time.perf_counter()
            ledger.store(key, "ledger", [read_step(sent, "step")], "", now_s)
            times_s.append(time.perf_counter() - began_s)
            rows.append(len(sent.entries) + len(sent.charges))
    return {"mean_ms": statistics.mean(times_s) * 1000, "mean_rows": statistics.mean(rows)}


def queries(now_s: float, one: Cluster) -> Iterator[tuple[str, GetCostRequest]]:
    def request(by: str, days: float = DAYS, until: float = 0, **more: object) -> GetCostRequest:
        return GetCostRequest(
            start_time=timestamp(now_s - days * DAY_S),
            end_time=timestamp(now_s + 60 - until * DAY_S),
            group_by=read_group_by(by),
            **{"max_groups": TABLE_ROWS} | more,  # type: ignore[arg-type]
        )

    yield "By team", request("team")
    yield "By team, idle shared", request("team", share_idle=True)
    yield "By team, idle shared, both ends cut days", request("team", 89.3, 4.6, share_idle=True)
    yield "By team, last 24 hours", request("team", 1)
    yield "By state", request("")
    for by in ("namespace", "node-type", "app", "cluster", "job"):
        yield f"By {by}", request(by)
    for by in ("app", "cluster", "job"):
        yield f"By {by}, idle shared", request(by, share_idle=True)
    yield "By job, 20,000 rows", request("job", max_groups=0)
    yield "By job, largest namespace", request("job", namespace="namespace-0")
    yield "By job, one long-lived cluster", request("job", cluster=one.info.uid)


async def ask(hub: Hub, request: GetCostRequest, runs: int) -> tuple[float, float]:
    """The median time, and the total cost."""
    times_s = []
    async with hub.connect() as peer:
        for _ in range(runs):
            began_s = time.perf_counter()
            answer = await peer.call(CostServiceStub(peer.channel).GetCost, request, timeout_s=300)
            times_s.append(time.perf_counter() - began_s)
    return statistics.median(times_s), answer.cost


def command_line_s(hub: Hub, by: str, runs: int) -> float:
    words = [sys.executable, "-P", "-m", "heliostat_cli", "cost", f"--by={by}"]
    env = os.environ | hub.env
    words += [f"--since={DAYS}d", f"--hub={hub.address}"]
    return statistics.median(
        timed(lambda: subprocess.run(words, env=env, check=True, stdout=subprocess.DEVNULL))
        for _ in range(runs)
    )


def without_rollups(database: Database, request: GetCostRequest) -> tuple[float, float, float]:
    """The time, the longest that it held the database in one go, and the total cost."""
    selection = Selection(
        frozenset([request.namespace]) if request.namespace else None, request.cluster
    )
    query = CostQuery(database, read_query(request), selection, uses_rollups=False)
    times_s, began_s = turns(query.read_more), time.perf_counter()
    cost = query.answer().cost
    times_s.append(time.perf_counter() - began_s)
    return sum(times_s), max(times_s), cost


def measure(options: argparse.Namespace, folder: Path) -> None:
    setting, path = report.setting(), folder / FILE_NAME
    made = folder / f"history-of-{options.ended}-and-{options.live}"
    if path.exists() and not made.exists():
        raise HeliostatError(f"{path} is not this benchmark's history of that many clusters")
    now_s = float(made.read_text()) if path.exists() else time.time()
    clusters = list(fleet_history.clusters(options.ended, options.live, now_s, random.Random(0)))
    with open_database(path, MIGRATIONS, central=True) as database:
        compaction_s = []
        if not made.exists():
            command.progress(f"Storing the costs of {len(clusters):,} clusters")
            fill(database, clusters, now_s)
            compaction_s = turns(lambda: HubLedger(database).compact(now_s))
            made.write_text(str(now_s))
        storing = storing_ms(database, clusters, now_s)
    file_mb = path.stat().st_size / 1e6
    oldest = min(clusters, key=lambda each: (bool(each.info.owner_kind), each.start_s))
    asked = dict(queries(now_s, oldest))
    command.progress("Asking the hub")
    with running_hub(folder) as hub:
        on_hub = {name: asyncio.run(ask(hub, each, options.runs)) for name, each in asked.items()}
        whole_s, plain_s = (command_line_s(hub, by, options.runs) for by in ("team", "namespace"))
        status = Path(f"/proc/{hub.pid}/status").read_text()
        peak_mb = int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024 / 1e6
    command.progress("Asking without rollups")
    with open_database(path, MIGRATIONS, central=True) as database:
        peer = {name: without_rollups(database, each) for name, each in asked.items()}
    for name in asked:
        if abs(on_hub[name][1] - peer[name][2]) > 1e-9 * peer[name][2]:
            raise HeliostatError(f"{name}: the totals are {on_hub[name][1]} and {peer[name][2]}")
    by_team_s = max(each for name, (each, _) in on_hub.items() if name.startswith("By team"))
    verdicts = [
        report.Verdict("The hub", "the slowest query by team", by_team_s, MAX_BY_TEAM_S, " s"),
        report.Verdict("`heliostat cost --by team`", "the whole run", whole_s, MAX_BY_TEAM_S, " s"),
        report.Verdict("The hub", "peak memory", peak_mb, MAX_MEMORY_MB, " MB"),
    ]
    rows = [[name, f"{on_hub[name][0]:.2f} s", f"{peer[name][0]:.2f} s"] for name in asked]
    merging = ""
    if compaction_s:
        merging = (
            f"Merging a day's hours took {sum(compaction_s):.1f} s, in turns of at most "
            f"{max(compaction_s):.2f} s. "
        )
    conditions = (
        f"{options.ended:,} ended and {options.live:,} running clusters in "
        f"{fleet_history.NAMESPACES} namespaces over {DAYS} days take {file_mb:,.0f} MB. The hub's "
        f"times are medians of {options.runs}, and the peer's are of one run. Their totals agree. "
        f"A query held the database for at most {max(x[1] for x in peer.values()):.2f} s at a "
        f"time. {merging}Storing a step of {storing['mean_rows']:.0f} rows took "
        f"{storing['mean_ms']:.2f} ms on average, without the commit. "
        f"`heliostat cost --by team` also asks for the budgets; `--by namespace`, which does not, "
        f"took {plain_s:.2f} s. {setting}"
    )
    table = report.table(["Query", "Hub", "Without rollups"], rows)
    print("\n\n".join([table, conditions, report.verdict_list(verdicts)]))
    document = {
        "setting": setting,
        "hub_s": {name: each[0] for name, each in on_hub.items()},
        "without_rollups_s": {name: each[0] for name, each in peer.items()},
        "compaction_s": compaction_s,
        "storing": storing,
        "file_mb": file_mb,
        "verdicts": [verdict.as_json() for verdict in verdicts],
    }
    command.write_json(options.json, document)


def main() -> None:
    parser = command.parser_for("hub.history", __doc__, ())
    for flag, default, what in (
        ("--ended", 50_000, "clusters that have ended"),
        ("--live", 1000, "clusters that are running"),
        ("--runs", 3, "times to ask the hub each query"),
    ):
        text = f"how many {what} (default: %(default)s)"
        parser.add_argument(flag, type=command.positive, default=default, metavar="N", help=text)
    parser.add_argument(
        "--keep",
        type=Path,
        metavar="FOLDER",
        help="keep the history here, and use it if it is there; storing it takes minutes",
    )
    options = parser.parse_args()
    if sys.platform != "linux":
        parser.error("only Linux reports a process's peak memory")
    with tempfile.TemporaryDirectory() as folder:
        command.run(lambda: measure(options, options.keep or Path(folder)))


if __name__ == "__main__":
    main()
