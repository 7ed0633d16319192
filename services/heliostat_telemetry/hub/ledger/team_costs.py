"""What each team pays of a step, with its share of the idle cost.

It is worked out when the step is stored, and from then on only added up. So idle cost stays within
its cluster, and no later label, merge or query moves it. The keys are those of the table `costs`.

A step's idle cost goes to the teams that used the cluster in that step. If none did, it goes to the
main user of the nearest work within an hour, or within a day on a RayJob's cluster, so that a job
pays for its cluster's start and end. Failing that, it goes to the team that the cluster had when
the step was first stored, or else stays idle. Costs that arrive over two days late come as whole
days, and each such day is shared as one step.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from heliostat.cost import groups
from heliostat.cost.groups import MONEY, SMALLER, Figures, Group, GroupBy, GroupKind, Rows
from heliostat.cost.steps import OTHER, Step
from heliostat.storage import Database
from heliostat_telemetry.ledger_parts import (
    PARTS,
    Grain,
    Part,
    kept,
    parameters,
    rows_of,
    sums_of,
    unit_of,
)

KEY = ("node_type", "kind", "team")
FIGURES = (
    "host_seconds",
    "money",
    "sampled_money",
    "cpu_seconds",
    "gpu_seconds",
    "estimated_money",
    "shared_money",
)
MIGRATION = f"""
    CREATE TABLE team_costs (
        key INTEGER NOT NULL,
        start_s INTEGER NOT NULL,
        step_s INTEGER NOT NULL,
        node_type TEXT NOT NULL,
        kind INTEGER NOT NULL,
        team TEXT NOT NULL,
        {", ".join(f"{each} REAL NOT NULL" for each in FIGURES)},
        PRIMARY KEY (key, start_s, step_s, node_type, kind, team)
    ) WITHOUT ROWID
"""

MAX_SHARES = 5000
"""Of pairs of a node type and a team that shares its idle cost, in one step."""
# The kind of a row that is no part of the total. It has the money of work whose job is not known.
_NO_JOB = 0
_SMALLER = Group(GroupKind.SMALLER, SMALLER[GroupBy.TEAM])
_UNATTRIBUTED = groups.named("", GroupBy.TEAM, is_known=False)
_WITHIN = "key = ? AND start_s >= ? AND start_s < ?"
_ADD = f"""
    INSERT INTO team_costs VALUES ({", ".join("?" * (3 + len(KEY) + len(FIGURES)))})
    ON CONFLICT DO UPDATE SET {", ".join(f"{x} = {x} + excluded.{x}" for x in FIGURES)}
"""

TeamCosts = dict[tuple[str, int, str], Figures]
"""By the fields of `KEY`. `kind` and `team` are those of a `Group`."""


def main_user(step: Step) -> str | None:
    """The team whose work cost most. It is empty if that work had no team, and None if none ran."""
    money: defaultdict[str, float] = defaultdict(float)
    for key, charge in step.charges.items():
        if (key.job or key.team) and (cost := charge.money + charge.unused_money):
            money[key.team] += cost
    return max(sorted(money), key=money.__getitem__, default=None)


def of_step(step: Step, payer: str | None, clusters_team: str) -> TeamCosts:
    """`payer` is the team that gets the idle cost if nobody used the cluster.

    All of a cluster's cost should reach a budget. So work with no team goes to the cluster's, and
    work whose job is not known is shared as idle cost is.
    """
    sums: defaultdict[str, tuple[list[Any], list[Any]]] = defaultdict(lambda: ([], []))
    for account, amount in step.amounts.items():
        sums[account.node_type][0].append((*account, *amount))
    for key, charge in step.charges.items():
        owner = key._replace(team=clusters_team) if key.job and not key.team else key
        sums[key.node_type][1].append((*owner, *charge))
    found: TeamCosts = {}
    by_type: dict[str, Rows] = {}
    for node_type, (entries, charges) in sums.items():
        by_type[node_type], no_job = groups.split(
            entries, charges, GroupBy.TEAM, share_idle=True, across_types=False
        )
        if no_job:
            found[node_type, _NO_JOB, ""] = [0.0, no_job, 0.0, 0.0, 0.0, 0.0, 0.0]
    weights = _limited(groups.weights(by_type.values()), max(MAX_SHARES // (len(sums) or 1), 1))
    if not weights and payer is not None:
        weights = {groups.named(payer or clusters_team, GroupBy.TEAM, is_known=True): 1.0}
    for node_type, rows in by_type.items():
        groups.share(rows, weights)
        if weights and (unknown := rows.pop(_UNATTRIBUTED, None)):
            whole = sum(weights.values())
            for group, weight in weights.items():
                groups.add(rows, group, [each * weight / whole for each in unknown])
        found |= {(node_type, kind.value, team): each for (kind, team), each in rows.items()}
    return found


def _limited(weights: dict[Group, float], most: int) -> dict[Group, float]:
    if rest := sorted(weights, key=lambda each: (-weights[each], each))[most:]:
        money = sum([weights.pop(each) for each in rest])
        weights[_SMALLER] = weights.get(_SMALLER, 0.0) + money
    return weights


def teams(costs: TeamCosts) -> set[str]:
    return {team for _, kind, team in costs if kind == GroupKind.NAMED}


def with_node_types(costs: TeamCosts, names: Collection[str]) -> TeamCosts:
    """With all other node types as one."""
    found: TeamCosts = {}
    for (name, kind, team), figures in costs.items():
        is_kept = not name or name in names
        groups.add(found, (name if is_kept else OTHER["node_type"], kind, team), figures)
    return found


def for_rollups(costs: TeamCosts, unnamed: Collection[str] = ()) -> TeamCosts:
    """Without node types, and with the `unnamed` teams as one."""
    found: TeamCosts = {}
    for (_, kind, team), figures in costs.items():
        is_lost = kind == GroupKind.NAMED and team in unnamed
        groups.add(found, ("", *_SMALLER) if is_lost else ("", kind, team), figures)
    return found


def add(database: Database, key: int, start_s: int, step_s: int, costs: TeamCosts) -> None:
    database.executemany(_ADD, [(key, start_s, step_s, *x, *row) for x, row in costs.items()])


def read(database: Database, key: int, start_s: int, end_s: int) -> TeamCosts:
    found: TeamCosts = {}
    for row in database.execute(f"SELECT * FROM team_costs WHERE {_WITHIN}", (key, start_s, end_s)):
        groups.add(found, row[3:6], list(row[6:]))
    return found


def delete(database: Database, key: int, start_s: int, end_s: int) -> None:
    database.execute(f"DELETE FROM team_costs WHERE {_WITHIN}", (key, start_s, end_s))


def sums(
    database: Database, parts: Sequence[Part], node_type: str, grain: Grain | None = None
) -> Iterator[tuple[int, Rows, float]]:
    """Each unit with what `groups.split` would return. Rollups cannot answer for a `node_type`."""
    rows: defaultdict[int, Rows] = defaultdict(dict)
    no_job: defaultdict[int, float] = defaultdict(float)
    for unit, kind, team, *figures in database.execute(
        f"""
        WITH {PARTS}
        SELECT {unit_of("team_costs", grain)}, kind, {kept("team") if grain else "team"},
            {sums_of(FIGURES, grain)}
        FROM {rows_of("team_costs")} GROUP BY 1, 2, 3
        """,
        parameters(parts, node_type, grain),
    ):
        if kind == _NO_JOB:
            no_job[unit] = figures[MONEY]
        else:
            rows[unit][Group(GroupKind(kind), team)] = figures
    return ((unit, each, no_job[unit]) for unit, each in rows.items())
