"""A company's clusters over 90 days, and the reports in which they send their costs.

Namespaces differ widely in size. Each has its own node types, a few teams, and some teams that it
shares with others. Most clusters belong to a RayJob and last about an hour. Of those that run now,
some are shared by many jobs and teams, and some serve apps, for up to all 90 days.
"""

import itertools
import math
import random
import uuid
from collections.abc import Iterator
from dataclasses import dataclass

from heliostat.api.hub.v1.report_pb2 import CostStep, ReportRequest
from heliostat.api.telemetry.v1.cluster_info_pb2 import ClusterInfo
from heliostat.cost.accounts import Account, Activity, Amount
from heliostat.cost.owners import Charge, OwnerAccount, add_to, taken_by
from heliostat.cost.steps import DAY_S, HOUR_S, Step
from heliostat.cost.stretches import US
from heliostat.wire.cost import write_step

DAYS = 90
NAMESPACES = 150
_COMMON_TYPES = ["cpu-small", "cpu-large", "highmem", "l4", "a10g", "a100", "h100", "spot-cpu"]
_IDLE = [Activity.STARTING, Activity.IDLE_TIMEOUT, Activity.IDLE_LEAVING]
_RARELY_IDLE = [Activity.IDLE_MINIMUM, Activity.IDLE_GANG, Activity.IDLE_OBJECTS]


@dataclass(frozen=True)
class Cluster:
    info: ClusterInfo
    start_s: float
    end_s: float
    node_types: list[str]
    teams: list[str]
    per_hour: float
    is_estimated: bool


def clusters(
    ended: int, live: int, now_s: float, rng: random.Random, days: int = DAYS
) -> Iterator[Cluster]:
    weights = list(itertools.accumulate(1 / (rank + 3) for rank in range(NAMESPACES)))
    for number in range(ended + live):
        (home,) = rng.choices(range(NAMESPACES), cum_weights=weights)
        teams = [f"team-{home}-{n}" for n in range(1 + home % 3)] + [f"platform-{home % 7}"]
        types = [*_COMMON_TYPES[home % 4 :][:5], *(f"group-{home}-{n}" for n in range(3))]
        length_s = min(max(rng.lognormvariate(math.log(HOUR_S), 1.4), 120), 10 * DAY_S)
        kind, end_s = "RayJob", now_s
        if number < ended:
            end_s = now_s - rng.uniform(600, days * DAY_S)
        elif rng.random() < 0.5:
            kind, length_s = rng.choice(["", "RayService"]), rng.uniform(1, 1.5 * days) * DAY_S
        owner = f"{rng.choice(['train', 'etl', 'eval', 'embed', 'tune'])}-{rng.randrange(3000)}"
        info = ClusterInfo(
            uid=str(uuid.UUID(int=rng.getrandbits(128))),
            namespace=f"namespace-{home}",
            name=f"{owner}-{rng.getrandbits(20):05x}",
            owner_kind=kind,
            owner_name=owner if kind else "",
            team=rng.choice(teams[:-1]),
        )
        yield Cluster(
            info,
            max(end_s - length_s, now_s - (days + 1) * DAY_S),
            end_s,
            rng.sample(types, rng.randint(1, 2 if kind == "RayJob" else 4)),
            teams,
            rng.lognormvariate(2, 1.5),
            is_estimated=home % 5 == 0,
        )


def report(cluster: Cluster, steps: list[CostStep], *, goodbye: bool = False) -> ReportRequest:
    return ReportRequest(
        cluster=cluster.info, ledger_id="ledger", cost_steps=steps, goodbye=goodbye
    )


def step(cluster: Cluster, start_s: int, step_s: int, rng: random.Random) -> CostStep:
    from_s, to_s = max(start_s, cluster.start_s), min(start_s + step_s, cluster.end_s)
    hours, estimated = (to_s - from_s) / HOUR_S, cluster.is_estimated
    charges: dict[OwnerAccount, Charge] = {}
    for job, team, app in _owners(cluster, start_s, hours, rng):
        for node_type in rng.sample(cluster.node_types, rng.randint(1, len(cluster.node_types))):
            money, unused = cluster.per_hour * hours * rng.random(), rng.random() / 2
            held_s = money * 1000
            key = OwnerAccount(node_type, Activity.BUSY, estimated, job, "", team, app)
            figures = held_s, money, money / 3, held_s * 8, held_s, held_s * unused, money * unused
            add_to(charges, key, Charge(*figures))
    amounts = taken_by(charges)
    amounts[Account("head", Activity.HEAD, estimated)] = Amount(to_s - from_s, 0.3 * hours)
    for node_type in cluster.node_types:
        for activity in _IDLE + _RARELY_IDLE:
            if rng.random() < (0.15 if activity in _RARELY_IDLE else min(0.4 + hours / 10, 0.95)):
                money = cluster.per_hour * hours * rng.random() / 8
                amounts[Account(node_type, activity, estimated)] = Amount(money * 1000, money)
    covered = [(round(from_s * US), round(to_s * US))]
    return write_step(Step(start_s, step_s, covered, amounts, charges))


def _owners(
    cluster: Cluster, start_s: int, hours: float, rng: random.Random
) -> list[tuple[str, str, str]]:
    info = cluster.info
    if info.owner_kind == "RayJob":
        return [(f"{info.owner_name}-{info.uid[:5]}", info.team, ""), ("", "", "")]
    if info.owner_kind == "RayService":
        apps = ["default", f"{info.owner_name}-router"]
        return [(f"(Serve app {app})", info.team, app) for app in apps]
    count = 1 + int(hours * rng.random() * 0.8)
    jobs = [(f"raysubmit_{start_s:x}{n:08x}", rng.choice(cluster.teams), "") for n in range(count)]
    return [*jobs, ("", "", "")]
