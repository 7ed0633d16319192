"""A hub's ledger and clusters' own ledgers in memory, joined as a sender joins them."""

import itertools
import sqlite3

from heliostat.api.telemetry.v1.cost_pb2 import GetCostRequest
from heliostat.cost.accounts import Account, Activity, Amount
from heliostat.cost.groups import GroupBy, break_down
from heliostat.cost.owners import Charge, OwnerAccount, taken_by
from heliostat.cost.steps import DAY_S, HOUR_S, Step
from heliostat.cost.stretches import US
from heliostat.wire.cost import read_step, write_step
from heliostat.wire.times import timestamp
from heliostat_telemetry import cost_store
from heliostat_telemetry.hub import cluster_table
from heliostat_telemetry.hub.ledger import store
from heliostat_telemetry.hub.selection import Selection

DAY_0 = 20_000 * DAY_S


def in_memory(*migrations):
    connection = sqlite3.connect(":memory:")
    connection.executescript(";".join(migrations))
    return connection


def copy_of(database):
    database.backup(copy := sqlite3.connect(":memory:"))
    return copy


def spending(jobs=(), *, idle=0.0, head=0.0, node_type="gpu"):
    """Amounts and charges. `jobs` maps a job, or its job, team and app, to its cost."""
    charges = {}
    for owner, money in dict(jobs).items():
        job, team, app = (*((owner,) if isinstance(owner, str) else owner), "", "")[:3]
        key = OwnerAccount(node_type, Activity.BUSY, False, job, "", team, app)
        charges[key] = Charge(money * 60, money, money / 2, money * 240, money * 60)
    amounts = {account: each for account, each in taken_by(charges).items() if each.money}
    for account, money in (
        (Account(node_type, Activity.IDLE_TIMEOUT, False), idle),
        (Account("head", Activity.HEAD, True), head),
    ):
        if money:
            amounts[account] = Amount(money * 60, money)
    return amounts, charges


def step(sums, start_s=0, end_s=None, step_s=HOUR_S):
    """Its times count from `DAY_0`."""
    end_s = start_s + step_s if end_s is None else end_s
    covered = [(round((DAY_0 + start_s) * US), round((DAY_0 + end_s) * US))]
    return Step(int(DAY_0 + start_s) // step_s * step_s, step_s, covered, *sums)


class Hub:
    def __init__(self):
        self.restore(in_memory(cluster_table.MIGRATION, store.MIGRATION))
        self.now_s = DAY_0 + DAY_S

    def restore(self, database):
        self.database, self.ledger = database, store.HubLedger(database)

    def cluster(self, name, namespace="ml", team="", uid=None):
        with self.database:
            return self.database.execute(
                "INSERT INTO clusters (uid, namespace, name, team) VALUES (?, ?, ?, ?)",
                (uid or f"uid-of-{name}", namespace, name, team),
            ).lastrowid

    def store(self, cluster, *steps, ledger_id="one", currency=""):
        messages = [write_step(each) if isinstance(each, Step) else each for each in steps]
        with self.database:
            read = [read_step(each, "step") for each in messages]
            self.ledger.store(cluster, ledger_id, read, currency, self.now_s)

    def send(self, cluster, own, most=100, hourly_from_s=None):
        """One report. Returns its steps."""
        after_s = self.ledger.cost_end_s(cluster, own.ledger_id())
        hourly_from_s = hourly_from_s or self.ledger.hourly_from_s(self.now_s)
        steps = list(itertools.islice(own.steps(after_s, hourly_from_s), most))
        self.store(cluster, *steps, ledger_id=own.ledger_id())
        return steps

    def compact(self):
        while self.ledger.compact(self.now_s):
            pass

    def ask(self, by=None, start_s=None, end_s=None, *, namespaces=None, cluster="", **more):
        """Its times count from `DAY_0`. It checks that the rows add up."""
        request = GetCostRequest(
            group_by=by,
            start_time=timestamp(None if start_s is None else DAY_0 + start_s),
            end_time=timestamp(None if end_s is None else DAY_0 + end_s),
            **more,
        )
        answer = self.ledger.answer(
            request, Selection(namespaces and frozenset(namespaces), cluster)
        )
        if by:
            assert abs(sum(x.cost for x in answer.groups) - answer.cost) <= 1e-8 * answer.cost
            assert len({each.name for each in answer.groups}) == len(answer.groups)
        return answer

    def rows(self, *arguments, **more):
        return {each.name: each.cost for each in self.ask(*arguments, **more).groups}


def own_ledger():
    return cost_store.CostStore(in_memory(*cost_store.MIGRATIONS))


def own_rows(ledgers, by: GroupBy, start_s=0, end_s=10_000 * DAY_S, **options):
    """The sums of the ledgers' own reports."""
    rows, stretch = {}, (DAY_0 + start_s, DAY_0 + end_s)
    for each in ledgers:
        amounts, charges = each.sums(*stretch).amounts, each.charges(*stretch, by=by)
        for group, row in break_down(amounts, charges, by, **options).rows:
            rows[group.name] = rows.get(group.name, 0) + row.charge.money
    return rows
