"""However a ledger's steps reach the hub, it ends with the ledger's figures."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule

from heliostat.cost.groups import GroupBy
from heliostat.cost.meter import Period
from heliostat.cost.steps import DAY_S, HOUR_S, MAX_STRETCHES
from heliostat.cost.stretches import joined, without
from heliostat.wire.cost import read_step
from heliostat.wire.times import seconds
from heliostat_telemetry import charge_table
from tests.hub.ledger_rig import DAY_0, Hub, copy_of, own_ledger, own_rows, spending, step

approx = pytest.approx
OWNERS = [("a", "x"), ("b", "x", "chat"), ("c", "y"), ("d",), ("",)]
money = st.floats(0.01, 1000)
sums = st.builds(
    spending,
    st.dictionaries(st.sampled_from(OWNERS), money, max_size=3),
    idle=money | st.just(0),
    head=money,
    node_type=st.sampled_from(["cpu", "gpu"]),
)


class Delivery(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.hub = Hub()
        self.cluster = self.hub.cluster("prod")
        self.ledgers = [own_ledger()]
        self.sent = []
        self.backup = None
        self.hourly_from_s = None

    @rule(sums=sums, length_s=st.sampled_from([0.25, 10, 100, 1900]))
    def spend(self, sums, length_s):
        self.ledgers[-1].add([Period(self.hub.now_s, self.hub.now_s + length_s, *sums)])
        self.hub.now_s += length_s

    @rule(length_s=st.sampled_from([7, 3000, 80_000, 3 * DAY_S, 95 * DAY_S]))
    def wait(self, length_s):
        if self.hub.now_s < DAY_0 + 800 * DAY_S:
            self.hub.now_s += length_s

    @rule(most=st.sampled_from([1, 2, 100]), hears=st.booleans())
    def report(self, most, hears):
        """It goes by the last answer that it heard, however long ago that was."""
        own = self.ledgers[-1]
        self.sent.append((own, self.hub.send(self.cluster, own, most, self.hourly_from_s)))
        if hears:
            self.hourly_from_s = self.hub.ledger.hourly_from_s(self.hub.now_s)

    @rule(before=sums, after=sums, days=st.sampled_from([0, 3, 95]), merges=st.booleans())
    def lose_the_hub_in_the_middle_of_an_hour(self, before, after, days, merges):
        self.spend(before, 100)
        self.report(100, hears=True)
        self.spend(after, 10)
        self.wait(days * DAY_S)
        if merges:
            self.compact_the_ledger(is_crowded=False)
        self.compact_the_hub()
        self.report(100, hears=False)

    @precondition(lambda self: self.sent)
    @rule(data=st.data())
    def deliver_an_old_report_again(self, data):
        own, steps = self.sent[data.draw(st.integers(0, len(self.sent) - 1))]
        self.hub.store(self.cluster, *steps, ledger_id=own.ledger_id())

    @rule(is_crowded=st.booleans())
    def compact_the_ledger(self, is_crowded):
        with pytest.MonkeyPatch.context() as patch:
            if is_crowded:
                patch.setattr(
                    charge_table.ChargeTable, "crowded_before_s", lambda *_: self.hub.now_s
                )
            self.ledgers[-1].compact(self.hub.now_s)

    @rule()
    def compact_the_hub(self):
        self.hub.compact()

    @rule(team=st.sampled_from(["", "x", "z"]))
    def change_the_team_label(self, team):
        with self.hub.database:
            self.hub.database.execute("UPDATE clusters SET team = ?", (team,))

    @rule()
    def replace_the_head(self):
        self.catch_up()
        self.ledgers.append(own_ledger())
        self.backup = None

    @rule()
    def back_up(self):
        self.backup = copy_of(self.hub.database), len(self.sent)

    @precondition(lambda self: self.backup)
    @rule()
    def restore(self):
        self.hub.restore(copy_of(self.backup[0]))
        # The hub turns down a report that continues from more than it has.
        del self.sent[self.backup[1] :]

    def catch_up(self):
        self.hub.send(self.cluster, self.ledgers[-1])
        assert not self.hub.send(self.cluster, self.ledgers[-1])

    def teardown(self):
        self.catch_up()
        for by in (GroupBy.JOB, GroupBy.TEAM, GroupBy.APP, GroupBy.NODE_TYPE):
            expected = own_rows(self.ledgers, by)
            for cluster in ("", "prod"):
                assert self.hub.rows(by, cluster=cluster) == approx(expected)
        shared = self.hub.rows(GroupBy.TEAM, share_idle=True)
        assert shared == approx(self.hub.rows(GroupBy.TEAM, share_idle=True, cluster="prod"))
        assert self.hub.ledger.totals([self.cluster]) == {
            self.cluster: approx(sum(expected.values()))
        }


TestDelivery = Delivery.TestCase
TestDelivery.settings = settings(max_examples=60, stateful_step_count=40, deadline=None)


@settings(max_examples=60, deadline=None)
@given(
    st.lists(
        st.tuples(
            st.integers(0, 2),
            st.integers(0, 300),
            st.integers(1, 50),
            st.sampled_from(["send", "send later", "compact"]),
        ),
        max_size=15,
    )
)
def test_ledgers_that_overlap_count_each_moment_once(moves):
    hub, ledgers, ends, minutes = Hub(), [own_ledger() for _ in range(3)], [0] * 3, set()
    cluster = hub.cluster("prod")
    for which, at, length, then in moves:
        start = max(at, ends[which])
        ends[which] = start + length
        minutes |= set(range(start, start + length))
        stretch = (DAY_0 + 22 * HOUR_S + each * 60 for each in (start, start + length))
        ledgers[which].add([Period(*stretch, *spending({"a": length}))])
        if then == "compact":
            hub.now_s += DAY_S
            hub.compact()
        hub.now_s = max(hub.now_s, DAY_0 + 2 * DAY_S)
        if then != "send later":
            hub.send(cluster, ledgers[which])
    for each in ledgers:
        hub.send(cluster, each)
    assert hub.ask(GroupBy.TEAM).cost == approx(len(minutes))
    assert hub.ask(GroupBy.JOB).cost == approx(len(minutes))


@given(*[st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)))] * 2)
def test_stretches_behave_as_sets_of_moments(some, others):
    def moments(stretches):
        return {each for stretch in stretches for each in range(*stretch)}

    left = without(joined(some), joined(others))
    assert moments(left) == moments(some) - moments(others)
    assert left == joined(left)


@pytest.mark.parametrize("days_later", [0, 5])
def test_ledger_that_was_rolled_back_keeps_the_share_that_the_hub_acknowledged(days_later):
    hub = Hub()
    cluster = hub.cluster("prod")
    hub.store(cluster, step(spending({"a": 30}), 0, 1800))
    hub.now_s += days_later * DAY_S
    hub.compact()
    # It went back to minute 20, and began again at minute 40 with a more expensive job.
    for minutes in (5, 10, 20):
        own = own_ledger()
        own.add([Period(DAY_0, DAY_0 + 1200, *spending({"a": 20}))])
        own.add([Period(DAY_0 + 2400, DAY_0 + 2400 + minutes * 60, *spending({"b": 9 * minutes}))])
        hub.store(cluster, *own.steps(0, hub.ledger.hourly_from_s(hub.now_s)))
        assert hub.rows(GroupBy.JOB) == approx({"a": 30, "b": 9 * minutes})
        assert hub.ask().cost == approx(30 + 9 * minutes)


def test_older_copy_of_a_step_that_arrives_late_changes_nothing():
    hub = Hub()
    cluster, older = hub.cluster("prod"), step(spending({"a": 1}), 0, 600)
    hub.store(cluster, older, step(spending({"a": 1, "b": 90}), 0, 1200), older)
    assert hub.rows(GroupBy.JOB) == {"a": 1, "b": 90}


def test_hour_that_the_hub_has_merged_is_taken_only_as_its_day():
    hub, own = Hub(), own_ledger()
    cluster = hub.cluster("prod")
    own.add([Period(DAY_0, DAY_0 + 600, *spending({"a": 1}))])
    hub.send(cluster, own)
    own.add([Period(DAY_0 + 600, DAY_0 + 4200, *spending({"b": 90}))])
    hub.now_s += 5 * DAY_S
    hub.compact()
    assert len(hub.send(cluster, own, hourly_from_s=DAY_0)) == 2
    assert hub.ledger.cost_end_s(cluster, own.ledger_id()) == DAY_0 + 600
    hub.send(cluster, own)
    assert hub.rows(GroupBy.JOB) == approx({"a": 1, "b": 90})


def test_ledger_that_outlasts_a_ray_cluster_gives_each_moment_to_one_run():
    own, change_s = own_ledger(), DAY_0 + 1830
    own.add([Period(DAY_0, DAY_0 + 3600, *spending({"a": 120}))])
    (first,), (second,) = own.steps(0, 0, 0, change_s), own.steps(0, 0, change_s, None)
    assert seconds(first.covered[0].end_time) == seconds(second.covered[0].start_time) == change_s
    assert [each.charges[0].cost for each in (first, second)] == approx([61, 59])


@pytest.mark.parametrize("filler", ["", "\U0001f600" * 240])
@pytest.mark.parametrize("many", ["jobs", "teams", "node types"])
def test_step_fits_in_a_report_with_all_its_money_and_its_most_expensive_job(many, filler):
    own, amounts, charges = own_ledger(), {}, {}
    for n in range(3000):
        name = f"{n}{filler}"
        owner = (name, name if many == "teams" else "x", filler)
        more = spending(
            {owner: 1 + 1000 * (n == 7)}, node_type=name if many == "node types" else "t"
        )
        for account, amount in more[0].items():
            amounts[account] = amount.plus(amounts[account]) if account in amounts else amount
        charges |= more[1]
    own.add([Period(DAY_0, DAY_0 + 60, amounts, charges)])
    (sent,) = own.steps(0, 0)
    assert sent.ByteSize() < 2**20
    read = read_step(sent, "step")
    assert read.money == approx(sum(each.money for each in read.charges.values())) == 4000
    assert f"7{filler}" in read.names("team" if many == "teams" else "job")


def test_step_with_too_many_gaps_stays_valid_and_its_next_copy_doubles_nothing():
    hub, own = Hub(), own_ledger()
    cluster, starts = hub.cluster("prod"), itertools.count(DAY_0, 2)
    for count in (MAX_STRETCHES + 50, 100):
        own.add(Period(s, s + 1, *spending(head=1)) for s in itertools.islice(starts, count))
        hub.send(cluster, own)
    assert hub.ask().cost == approx(MAX_STRETCHES + 150)


def test_hour_with_an_absurd_price_does_not_hold_up_the_hours_after_it():
    hub, own = Hub(), own_ledger()
    for hour, cost in enumerate([1, 1e13, 2]):
        start_s = DAY_0 + hour * HOUR_S
        own.add([Period(start_s, start_s + HOUR_S, *spending(head=cost))])
    hub.send(hub.cluster("prod"), own)
    answer = hub.ask(cluster="prod")
    assert (answer.cost, answer.unrecorded.seconds) == (approx(3), HOUR_S)


def test_each_ledger_has_its_own_id():
    assert len({own_ledger().ledger_id() for _ in range(3)}) == 3
