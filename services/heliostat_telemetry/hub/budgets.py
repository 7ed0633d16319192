"""What each team has spent this month and is expected to spend, beside its budget."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Collection, Mapping, Set
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from heliostat.api.hub.v1 import hub_pb2
from heliostat.api.telemetry.v1 import cost_pb2
from heliostat.config.parsing.document import did_you_mean
from heliostat.cost import forecast
from heliostat.errors import UnavailableError
from heliostat.storage import Database
from heliostat.wire.times import duration, timestamp
from heliostat_telemetry.hub.budgets_file import read_budgets
from heliostat_telemetry.hub.last_good_file import LastGoodFile
from heliostat_telemetry.hub.ledger.store import HubLedger
from heliostat_telemetry.hub.selection import Selection
from heliostat_telemetry.hub.shared_thread import SharedThread

GOOD_COPY = "last-good-budgets.yaml"
REFRESH_S = 60.0
OLD_COSTS_REFRESH_S = 3600.0
MAX_TEAMS_WARNED_OF = 10
# With more clusters on record, working out the budgets would hold up `heliostat cost --by team`.
MAX_CLUSTERS_FOR_FRESH_ANSWERS = 1000


@dataclass(slots=True)
class TeamMonth:
    spent: float = 0.0
    estimated_spent: float = 0.0
    still_to_come: float = 0.0

    @property
    def forecast(self) -> float:
        return self.spent + self.still_to_come


@dataclass(frozen=True, slots=True)
class Spending:
    time_s: float
    month: forecast.Month
    basis_s: float
    clusters: int
    """How many the hub has on record."""
    teams: Mapping[str, TeamMonth]
    namespaces: Mapping[str, Set[str]]
    """Where each team spent what `teams` is worked out from, or else where it ever spent."""

    def namespaces_of(self, team: str) -> Set[str]:
        """A team that has never spent is taken to be a namespace, as teams are by default."""
        return self.namespaces.get(team) or {team}


class BudgetsFile(LastGoodFile[dict[str, float]]):
    def __init__(self, path: Path | None, state_dir: Path) -> None:
        super().__init__("budgets file", path, state_dir / GOOD_COPY, read_budgets)


class Budgets:
    """Metrics and warnings use what was last worked out. So does `ListBudgets` on a large hub."""

    def __init__(
        self, file: BudgetsFile, database: Database, ledger: HubLedger, disk: SharedThread
    ) -> None:
        self._file = file
        self._database = database
        self._ledger = ledger
        self._disk = disk
        self._one_refresh = asyncio.Lock()
        self._old_namespaces: tuple[float, dict[str, set[str]]] = (0, {})
        self.spending: Spending | None = None
        self.unknown_teams: list[str] = []
        """Warnings of teams that have a budget and have never spent, as a misspelt one has not."""

    @property
    def monthly(self) -> Mapping[str, float]:
        return self._file.content or {}

    def warnings(self) -> list[str]:
        return [*filter(None, [self._file.problem]), *self.unknown_teams]

    async def run(self) -> None:
        changed = asyncio.Event()
        async with asyncio.TaskGroup() as group:
            group.create_task(self._file.run(changed.set))
            while True:
                changed.clear()
                with contextlib.suppress(UnavailableError):
                    await self._refresh()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(REFRESH_S):
                        await changed.wait()

    async def answer(self, reads: Set[str] | None) -> hub_pb2.ListBudgetsResponse:
        """For a caller who may read those namespaces, or all of them."""
        spending, budgets = await self._recent(), []
        for team, budget in self.monthly.items():
            if reads is None or spending.namespaces_of(team) <= reads:
                month = spending.teams.get(team, TeamMonth())
                budgets.append(
                    hub_pb2.Budget(
                        team=team,
                        budget=budget,
                        spent=month.spent,
                        forecast=month.forecast,
                        estimated_spent=month.estimated_spent,
                    )
                )
        return hub_pb2.ListBudgetsResponse(
            budgets=sorted(budgets, key=lambda each: (-each.forecast / each.budget, each.team)),
            month_start_time=timestamp(spending.month.start_s),
            month_end_time=timestamp(spending.month.end_s),
            forecast_basis=duration(spending.basis_s),
        )

    async def _recent(self) -> Spending:
        last, now_s = self.spending, time.time()
        if last is None or last.clusters <= MAX_CLUSTERS_FOR_FRESH_ANSWERS:
            return await self._refresh()
        is_recent = last.time_s <= now_s < min(last.time_s + 2 * REFRESH_S, last.month.end_s)
        # While there are no budgets, nobody works out which readers may see each team.
        lacks_namespaces = self.monthly and not last.namespaces
        return last if is_recent and not lacks_namespaces else await self._refresh()

    async def _refresh(self) -> Spending:
        """Callers who wait together share one answer, which was begun after they asked."""
        asked_s = time.time()
        async with self._one_refresh:
            if self.spending is None or not asked_s < self.spending.time_s <= time.time():
                self.spending = await self._ask_ledger(time.time())
                self.unknown_teams = await asyncio.to_thread(
                    _unknown_teams, self.monthly, self.spending.namespaces
                )
            return self.spending

    async def _ask_ledger(self, now_s: float) -> Spending:
        """Each query takes a turn of its own on the database thread, so reports get in between."""
        upkeep, month = self._disk.upkeep, forecast.month_of(now_s)
        first_s, clusters = await upkeep(partial(self._on_record, now_s))
        teams: defaultdict[str, TeamMonth] = defaultdict(TeamMonth)
        for row in await self._by_team(month.start_s, month.end_s):
            teams[row.name] = TeamMonth(row.cost, row.estimated_cost)
        for start_s, end_s, times in forecast.rest_of_month(now_s, first_s):
            for row in await self._by_team(start_s, end_s):
                teams[row.name].still_to_come += row.cost * times
        basis_s = forecast.basis_s(now_s, first_s)
        recent_s = min(month.start_s, now_s - basis_s)
        namespaces = await self._namespaces(recent_s, now_s) if self.monthly else {}
        return Spending(now_s, month, basis_s, clusters, dict(teams), namespaces)

    async def _namespaces(self, recent_s: float, now_s: float) -> dict[str, set[str]]:
        """All of the ledger is read only for a team with no recent costs, and then rarely."""
        recent = await self._disk.upkeep(partial(self._ledger.team_namespaces, recent_s))
        read_s, ever = self._old_namespaces
        if self.monthly.keys() - recent and abs(now_s - read_s) > OLD_COSTS_REFRESH_S:
            ever = await self._disk.upkeep(partial(self._ledger.team_namespaces, 0))
            self._old_namespaces = now_s, ever
        return ever | recent

    def _on_record(self, now_s: float) -> tuple[float, int]:
        """The time of the first report, and the number of clusters.

        Older costs are only those of clusters that still ran then, so they give no true rate.
        """
        query = """
            SELECT coalesce((SELECT min(first_s) FROM reports), ?), coalesce(sum(clusters), 0)
            FROM condition_counts
        """
        first_s, clusters = self._database.execute(query, (now_s,)).fetchone()
        return first_s, clusters

    async def _by_team(self, start_s: float, end_s: float) -> list[cost_pb2.CostGroup]:
        request = cost_pb2.GetCostRequest(
            start_time=timestamp(start_s),
            end_time=timestamp(end_s),
            group_by=cost_pb2.GROUP_BY_TEAM,
            share_idle=True,
        )
        query = self._ledger.query(request, Selection())
        while await self._disk.upkeep(query.read_more):
            pass
        rows = (await self._disk.upkeep(query.answer)).groups
        return [each for each in rows if each.kind == cost_pb2.GROUP_KIND_NAMED]


def _unknown_teams(budgets: Mapping[str, float], known: Collection[str]) -> list[str]:
    """A hub that has no costs yet cannot tell."""
    unknown = [team for team in budgets if team not in known] if known else []
    others = [team for team in known if team not in budgets]
    warnings = [
        f"the team {team!r} has a budget, and has never spent anything{did_you_mean(team, others)}"
        for team in unknown[:MAX_TEAMS_WARNED_OF]
    ]
    if more := unknown[MAX_TEAMS_WARNED_OF:]:
        warnings.append(f"teams with a budget that have never spent anything: {len(more):,} more")
    return warnings
