"""Running sums of many clusters' costs, so that a query over months reads few rows.

A pool is the clusters of one namespace that have the same currency. Its rollups are rows
of the ledger's own tables, under negative keys. They have each team and app, but no job's name.
No row is shared between namespaces.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from heliostat.cost.accounts import Account, Amount
from heliostat.cost.owners import Charge, OwnerAccount, add_to
from heliostat.cost.steps import DAY_S, OTHER, Step
from heliostat.storage import Database
from heliostat_telemetry.charge_table import ANY_JOB
from heliostat_telemetry.cost_store import CostStore
from heliostat_telemetry.hub.ledger import team_costs
from heliostat_telemetry.hub.ledger.team_costs import TeamCosts
from heliostat_telemetry.ledger_parts import Part

KeyT = TypeVar("KeyT")

STEPS_S = (DAY_S, 6 * DAY_S, 36 * DAY_S)
"""Each is a multiple of the one before."""
BLOCK_S = STEPS_S[-1]
# Less than this part of a sum is what rounding leaves behind.
_ROUNDING = 1e-13
# Seconds or money. Larger steps that have passed through a row can leave this much in it.
_NOTHING = 1e-7
_COLUMNS = {
    "costs": (Account._fields, Amount._fields),
    "charges": (OwnerAccount._fields, Charge._fields),
    "team_costs": (team_costs.KEY, team_costs.FIGURES[:2]),
}


class Copy(NamedTuple):
    """A step as a pool's sums have it."""

    step: Step
    teams: TeamCosts

    @classmethod
    def of(cls, step: Step, teams: TeamCosts, unnamed: Mapping[str, Sequence[str]]) -> "Copy":
        """`unnamed` has the names of each kind for which the rollups have no room."""
        for field in OTHER:
            if lost := unnamed.get(field):
                step = step.renamed(field, step.names(field).difference(lost).__contains__)
        return cls(step, team_costs.for_rollups(teams, set(unnamed.get("payer", ()))))

    def emptied(self) -> "Copy":
        return Copy(self.step._replace(amounts={}, charges={}), {})


def _key(pool: int, tier: int) -> int:
    return -(pool * len(STEPS_S) + tier)


def parts_of_days(unit: int, pool: int, start_s: int, end_s: int, tier: int) -> list[Part]:
    """The fewest rollups, up to that tier, that make up the days between two midnights."""
    if start_s >= end_s:
        return []
    step_s = STEPS_S[tier]
    from_s, to_s = math.ceil(start_s / step_s) * step_s, end_s // step_s * step_s
    if from_s >= to_s:
        return parts_of_days(unit, pool, start_s, end_s, tier - 1)
    return [
        *parts_of_days(unit, pool, start_s, from_s, tier - 1),
        Part(unit, _key(pool, tier), from_s, to_s),
        *parts_of_days(unit, pool, to_s, end_s, tier - 1),
    ]


def longest_tier(step_s: int) -> int:
    """The last whose rollups each lie within one step of that length, or else -1."""
    return sum(step_s % each == 0 for each in STEPS_S) - 1


def count(parts: Sequence[Part]) -> int:
    """How many rollups the parts can have."""
    return sum(int(x.end_s - x.start_s) // STEPS_S[-x.key % len(STEPS_S)] for x in parts)


def replace(database: Database, pool: int, was: Copy, now: Copy) -> None:
    """Take one step out of a pool's sums and put in another, of the same day."""
    old, new = was.step, now.step
    old_charges, new_charges = _without_jobs(old), _without_jobs(new)
    amounts = {key: Amount(*x) for key, x in _changes(old.amounts, new.amounts, Amount()).items()}
    charges = {key: Charge(*x) for key, x in _changes(old_charges, new_charges, Charge()).items()}
    teams = _changes(was.teams, now.teams, [0.0] * len(team_costs.FIGURES))
    for tier, step_s in enumerate(STEPS_S):
        at = key, start_s, _ = _key(pool, tier), new.start_s // step_s * step_s, step_s
        CostStore(database, key).add_to_step(start_s, step_s, amounts, charges)
        team_costs.add(database, *at, teams)
        _drop_emptied(database, "costs", at, old.amounts, new.amounts)
        _drop_emptied(database, "charges", at, old_charges, new_charges)
        _drop_emptied(database, "team_costs", at, was.teams, now.teams)


def forget_before(database: Database, pool: int, time_s: int) -> None:
    for tier in range(len(STEPS_S)):
        CostStore(database, _key(pool, tier)).forget_before(time_s)
        team_costs.delete(database, _key(pool, tier), 0, time_s)


def _without_jobs(step: Step) -> dict[OwnerAccount, Charge]:
    charges: dict[OwnerAccount, Charge] = {}
    for (node_type, activity, estimated, job, _, team, app), charge in step.charges.items():
        key = OwnerAccount(node_type, activity, estimated, job and ANY_JOB, "", team, app)
        add_to(charges, key, charge)
    return charges


def _changes(
    old: Mapping[KeyT, Sequence[float]],
    new: Mapping[KeyT, Sequence[float]],
    zero: Sequence[float],
) -> dict[KeyT, list[float]]:
    changes = {}
    for key in old.keys() | new.keys():
        was, now = old.get(key, zero), new.get(key, zero)
        change = [b - a for a, b in zip(was, now, strict=True)]
        if any(abs(each) > a * _ROUNDING for each, a in zip(change, was, strict=True)):
            changes[key] = change
    return changes


def _drop_emptied(
    database: Database,
    table: str,
    at: tuple[int, int, int],
    old: Mapping[Any, Any],
    new: Mapping[Any, Any],
) -> None:
    """A name that only the old step had must not stay, as a row with a rounding error in it."""
    if gone := [key for key in old if key not in new]:
        fields, figures = _COLUMNS[table]
        tests = [f"{name} = ?" for name in ("key", "start_s", "step_s", *fields)]
        tests += [f"{name} <= ? * {100 * _ROUNDING} + {_NOTHING}" for name in figures]
        database.executemany(
            f"DELETE FROM {table} WHERE {' AND '.join(tests)}",
            [(*at, *key, *old[key][: len(figures)]) for key in gone],
        )
