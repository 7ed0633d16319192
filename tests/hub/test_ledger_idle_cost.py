"""Which team pays for a cluster's idle cost."""

import pytest

from heliostat.cost.groups import GroupBy
from heliostat.cost.steps import DAY_S, HOUR_S
from heliostat_telemetry.hub.ledger import name_limits, team_costs
from tests.hub import rig
from tests.hub.ledger_rig import DAY_0, Hub, spending, step

approx = pytest.approx
IDLE = "(idle)"


@pytest.fixture
def hub():
    return Hub()


def paid(hub, *stretch, **options):
    return hub.rows(GroupBy.TEAM, *stretch, share_idle=True, **options)


def assert_paid(hub, expected, **options):
    """By the whole hub and cluster by cluster, before and after the hours become days."""
    names = [name for (name,) in hub.database.execute("SELECT name FROM clusters")]
    for _ in range(2):
        assert paid(hub, **options) == approx(expected)
        added = {}
        for name in names:
            for team, cost in paid(hub, cluster=name, **options).items():
                added[team] = added.get(team, 0) + cost
        assert added == approx(expected)
        hub.now_s += 10 * DAY_S
        hub.compact()


def relabel(hub, team):
    hub.database.execute("UPDATE clusters SET team = ?", (team,))


@pytest.mark.parametrize(
    ("namespace", "team", "unused"), [("ml", "ml", "ml"), ("", "", IDLE)], ids=["pods", "VMs"]
)
def test_idle_cost_stays_within_its_cluster(hub, namespace, team, unused):
    for name, sums in {
        "forgotten": spending(idle=1000),
        "tiny": spending({("job", "speech"): 0.01}),
        "wasteful": spending({("job", "a"): 1}, idle=99),
        "full": spending({("job", "b"): 100}),
    }.items():
        hub.store(hub.cluster(name, namespace, team), step(sums))
    expected = {unused: 1000, "speech": 0.01, "a": 100, "b": 100}
    assert paid(hub, 0, 1800) == approx({name: cost / 2 for name, cost in expected.items()})
    assert_paid(hub, expected)


def test_work_with_no_team_or_no_known_job_is_paid_for_within_its_cluster(hub):
    for name, team, jobs in (
        ("short", "batch", {("job", "speech"): 1, ("",): 2}),
        ("unseen", "vision", {("",): 4}),
        ("vm", "search", {("job",): 8}),
        ("nobodys", "", {("",): 16}),
    ):
        hub.store(hub.cluster(name, team, team), step(spending(jobs)))
    assert_paid(hub, {"speech": 3, "vision": 4, "search": 8, "(unattributed)": 16})
    assert hub.ask(GroupBy.TEAM, share_idle=True).unattributed_cost == approx(22)


async def test_budget_has_no_idle_cost_of_a_cluster_that_its_team_did_not_use(tmp_path):
    (budgets := tmp_path / "budgets.yaml").write_text("monthly: {vision: 500, speech: 500}")
    now = rig.hour(0)
    async with rig.running_hub(tmp_path, budgets=budgets) as hub:
        await hub.report(rig.report("forgotten", cost_steps=[rig.step(now, 0, 1000)]))
        await hub.report(rig.report("tiny", cost_steps=[rig.step(now, 0.01, team="speech")]))
        spent = {each.team: each.spent for each in (await hub.budgets()).budgets}
    assert spent == approx({"vision": 1000, "speech": 0.01})


@pytest.mark.parametrize("work_hour", [11, 24], ids=["at noon", "at midnight"])
@pytest.mark.parametrize(("owner_kind", "waits_h"), [("", 0), ("RayJob", 0), ("RayJob", 5)])
def test_job_pays_for_its_cluster_s_start_and_end(hub, work_hour, owner_kind, waits_h):
    cluster, work_s = hub.cluster("train", "batch", "batch"), work_hour * HOUR_S
    hub.database.execute("UPDATE clusters SET owner_kind = ?", (owner_kind,))
    hub.now_s += DAY_S
    began_s = work_s - waits_h * HOUR_S
    hub.store(cluster, step(spending(head=1), began_s - 300, began_s))
    hub.store(cluster, *(step(spending(head=1), x) for x in range(began_s, work_s, HOUR_S)))
    hub.store(cluster, step(spending(head=1), work_s, work_s + 60))
    assert paid(hub) == approx({"batch": 2 + waits_h})
    hub.store(cluster, step(spending({("job", "vision"): 10}, head=2), work_s))
    hub.store(cluster, step(spending(idle=3), work_s + HOUR_S, work_s + HOUR_S + 300))
    assert hub.ledger.team_namespaces(DAY_0) == {"vision": {"batch"}}
    assert_paid(hub, {"vision": 16 + waits_h})


def test_team_that_paid_only_until_the_jobs_began_has_no_row_left(hub):
    costs = {hub.cluster(f"c{n}", "batch", "batch"): x for n, x in enumerate([3e4 / 7, 1e-3 / 3])}
    for cluster, cost in costs.items():
        hub.store(cluster, step(spending(head=cost), 0, 60))
    for cluster, cost in costs.items():
        hub.store(cluster, step(spending({("job", "vision"): 1}, head=cost)))
    assert list(paid(hub)) == ["vision"]


def test_each_hour_is_shared_by_its_own_users_and_the_night_goes_to_the_cluster_s_team(hub):
    work = {9: {("a", "x"): 3, ("b", "y"): 1}, 15: {("c", "y"): 2}}
    hours = [step(spending(work.get(n, {}), idle=4), n * HOUR_S) for n in range(24)]
    hub.store(hub.cluster("shared", team="platform"), *hours)
    assert_paid(hub, {"x": 3 + 3 + 2 * 4, "y": 1 + 1 + 2 + 3 * 4, "platform": 18 * 4})


def test_unused_day_that_is_sent_whole_does_not_go_to_the_users_of_the_next(hub):
    hub.now_s += 10 * DAY_S
    days = [spending(idle=24), spending({("a", "x"): 1}, idle=2), spending(idle=24)]
    steps = [step(each, n * DAY_S, step_s=DAY_S) for n, each in enumerate(days)]
    hub.store(hub.cluster("shared", team="platform"), *steps)
    assert_paid(hub, {"x": 3, "platform": 48})


def test_costs_on_record_keep_their_team_when_the_label_changes(hub):
    cluster = hub.cluster("prod", team="old")
    hours = [step(spending(idle=10), n * HOUR_S) for n in range(24)]
    hub.store(cluster, *hours[:22], step(spending(idle=5), 22 * HOUR_S, 22.5 * HOUR_S))
    relabel(hub, "new")
    hub.store(cluster, *hours)
    relabel(hub, "newer")
    assert_paid(hub, {"old": 230, "new": 10})


def test_node_types_add_up_to_what_each_team_pays(hub):
    gpu = step(spending({("a", "x"): 2, ("",): 1}, idle=4, head=4))
    cpu = step(spending({("b", "y"): 2}, node_type="cpu"))
    hub.store(hub.cluster("mixed", team="platform"), gpu.plus(cpu))
    answer = hub.ask(GroupBy.TEAM, share_idle=True)
    assert answer.unattributed_cost == approx(1)
    assert [(x.name, x.cost, x.shared_cost, x.estimated_cost) for x in answer.groups] == [
        ("x", 9.75, 7, 3),
        ("y", 3.25, 1, 1),
    ]
    assert_paid(hub, {"x": 6.75, "y": 0.25}, node_type="gpu")
    assert_paid(hub, {"x": 3, "y": 1}, node_type="head")
    assert_paid(hub, {"y": 2}, node_type="cpu")


def test_step_with_too_many_shares_gives_the_smallest_to_one_row(hub, monkeypatch):
    monkeypatch.setattr(team_costs, "MAX_SHARES", 4)
    jobs = {("job", team): cost for team, cost in zip("wxyz", (4, 3, 2, 1), strict=True)}
    hub.store(hub.cluster("busy"), step(spending(jobs, head=10)))
    assert_paid(hub, {"w": 8, "x": 6, "y": 2, "z": 1, "(smaller teams)": 3})


def test_endless_team_labels_keep_their_money_in_few_rollups(hub, monkeypatch):
    monkeypatch.setitem(name_limits.LIMITS, "payer", name_limits.Limit(2, 12))
    cluster = hub.cluster("bad")
    for hour in range(10):
        relabel(hub, f"team-{hour}")
        for minutes in (30, 60):
            start_s = hour * HOUR_S
            hub.store(cluster, step(spending(head=minutes), start_s, start_s + minutes * 60))
    for _ in range(2):
        assert paid(hub) == approx({"team-0": 60, "team-1": 60, "(smaller teams)": 480})
        assert paid(hub, cluster="bad") == approx({f"team-{n}": 60 for n in range(10)})
        hub.now_s += 10 * DAY_S
        hub.compact()
