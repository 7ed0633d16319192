"""What each adviser says of a cluster at one moment, and when it keeps quiet."""

import random
from dataclasses import replace

import pytest

from heliostat.cost.accounts import Account, Activity, Amount
from heliostat.model.holders import HolderKind, Job
from heliostat.model.provider import WaitReason
from heliostat.model.resources import IMPLICIT_PREFIX, UNIT
from heliostat.model.write_status import Mode, Pause, WriteStatus
from heliostat.providers import empty_spec
from heliostat.savings.advise import advise
from heliostat.savings.ledger import Hour, Ledger
from heliostat.savings.left_over import beside_other_work
from heliostat.savings.saving import Kind
from tests.savings.advised import ENDED, HOUR_S, RUNNING, actor, amounts, inputs_for, savings_for
from tests.scenarios.scene import configured
from tests.support.values import NOW, instance, node, node_type, on_provider, spec_of, tasks

GPU = node_type("gpu", {"CPU": 32, "GPU": 4}, price=12)
CPU = node_type("cpu", {"CPU": 8}, price=1)
SLICE = node_type("slice", {"TPU": 4}, price=5, hosts_per_replica=2)
SPEC = spec_of(GPU, CPU, SLICE)
TENTH = {"GPU": 0.1}
GROUP = HolderKind.PLACEMENT_GROUP


def using(name, kind=GPU, extra=None, **used):
    total = {key: units / 10_000 for key, units in kind.resources.items()} | (extra or {})
    return node(name, kind, total=total, free={k: n - used.get(k, 0) for k, n in total.items()})


A, B = using("a", **TENTH), using("b", **TENTH)


def at_once(spec, *things, **options):
    return savings_for(spec, *things, lasted_s=0, **options)


def test_forgotten_actor_is_listed_at_once_with_its_whole_node():
    (saving,) = at_once(SPEC, A, actor(A, TENTH), gcs_address="10.0.0.1:6379")
    assert (saving.kind, saving.money.per_month, saving.money.estimated) == (
        "left_over",
        8760,
        False,
    )
    assert saving.evidence == (
        "detached actor embedder, from job train-7, which ended 3 h ago; 0.1 of 4 GPUs",
    )
    (step,) = saving.steps
    assert step.command.startswith("""python -c 'import ray; ray.init("10.0.0.1:6379"); """)
    assert step.command.endswith(f"""; kill("embedder", "search", "{actor(A, TENTH).id}")'""")


@pytest.mark.parametrize(
    ("spec", "others", "options"),
    [
        (SPEC, [actor(A, {}, "other", RUNNING)], {}),
        (SPEC, [actor(A, {}, "", RUNNING, kind=HolderKind.DRIVER)], {}),
        (SPEC, [actor(A, {}, "called", last_call_s=NOW - 60)], {}),
        (SPEC, [tasks(1, {"GPU": 4})], {}),
        (SPEC, [], {"floor": [tasks(1, {"GPU": 4})]}),
        (SPEC, [], {"unmanaged": ["a"]}),
        (spec_of(replace(GPU, min_workers=1)), [], {}),
        (configured(GPU, spare=[{"resources": {"GPU": 1}}]), [], {}),
    ],
)
def test_forgotten_actor_saves_nothing_if_its_node_would_stay(spec, others, options):
    assert at_once(spec, A, actor(A, TENTH), *others, **options) == []


def test_work_that_no_holder_accounts_for_keeps_the_node():
    shared = using("a", CPU=4, **TENTH)
    assert at_once(SPEC, shared, actor(shared, TENTH)) == []


@pytest.mark.parametrize(
    ("called_ago_h", "is_listed"), [(31, True), (26, True), (23, False), (0, False)]
)
def test_actor_that_was_called_lately_is_in_use(called_ago_h, is_listed):
    job = ENDED._replace(end_s=NOW - 30 * HOUR_S)
    holder = actor(A, TENTH, job=job, last_call_s=NOW - called_ago_h * HOUR_S)
    assert bool(at_once(SPEC, A, holder)) == is_listed


def test_actor_in_doubt_is_named_and_has_a_saving_of_its_own_after_the_sure_one():
    cheap = using("c", CPU, CPU=1)
    quiet = actor(A, TENTH, "quiet", last_call_doubt="no records")
    sure, unsure = at_once(SPEC, A, cheap, quiet, actor(cheap, {"CPU": 1}))
    assert [(x.money.instance_ids, x.money.per_hour) for x in (sure, unsure)] == [
        (("c",), 1),
        (("a",), 12),
    ]
    assert "quiet" not in str(sure)
    assert "in use" not in str(sure)
    assert unsure.summary.endswith("but may still be in use")
    assert unsure.evidence[-1] == "detached actor quiet may be in use: no records"
    (step,) = unsure.steps
    assert step.text.startswith("Check first that nothing uses detached actor quiet")


def test_sure_and_doubtful_on_one_node_share_its_money_but_no_command():
    both = using("a", GPU=0.2)
    quiet = actor(both, TENTH, "quiet", last_call_doubt="no records")
    (saving,) = at_once(SPEC, both, quiet, actor(both, TENTH))
    assert saving.money.per_hour == 12
    assert saving.summary.endswith("but 1 of them may still be in use")
    assert [(x.text[:5], x.command.count("; kill(")) for x in saving.steps] == [
        ("If no", 1),
        ("Check", 1),
    ]


def test_doubt_about_what_would_end_with_it_is_a_doubt_about_the_owner_or_group():
    doubt = {"last_call_doubt": "no records"}
    group = actor(A, TENTH, "pool", kind=GROUP)
    inside = actor(A, TENTH, "inner", placement_group_id=group.id, **doubt)
    child = actor(A, TENTH, "inner", detached=False, **doubt)
    for held in ([group, inside], [actor(A, {}), child]):
        (saving,) = at_once(SPEC, A, *held)
        assert saving.evidence[-1].endswith("actor inner may be in use: no records")
        assert all(each.text.startswith("Check first") for each in saving.steps)


def test_group_that_another_job_used_lately_is_in_use():
    assert at_once(SPEC, A, actor(A, TENTH, "pool", kind=GROUP, last_call_s=NOW - 3)) == []


def test_call_by_its_own_job_does_not_make_an_actor_used():
    job = ENDED._replace(end_s=NOW - 1)
    assert at_once(SPEC, A, actor(A, TENTH, job=job, last_call_s=NOW - 2))


def test_left_overs_of_several_jobs_on_one_node_share_one_saving():
    both = using("a", GPU=0.2)
    other = actor(both, TENTH, "ranker", Job("09", "other", 1, NOW - 5))
    (saving,) = at_once(SPEC, both, actor(both, TENTH), other)
    assert (
        saving.summary
        == '2 detached actors have outlived their jobs, and keep 1 node of type "gpu"'
    )
    assert (saving.money.per_hour, saving.steps[0].command.count("; kill(")) == (12, 2)


def test_group_on_two_nodes_is_ended_once_and_not_under_an_actor_in_use():
    group = [actor(each, TENTH, "pool", kind=GROUP) for each in (A, B)]
    (saving,) = at_once(SPEC, A, B, *group)
    assert (saving.money.per_hour, saving.steps[0].command.count("remove_placement")) == (24, 1)
    inside = actor(B, TENTH, placement_group_id=group[0].id, last_call_s=NOW)
    assert at_once(SPEC, A, B, *group, inside) == []


def test_child_of_a_detached_actor_is_ended_through_its_owner_on_another_node():
    full = using("full", GPU=4)
    child, owner = actor(A, TENTH, "", detached=False), actor(full, {}, "owner")
    (saving,) = at_once(SPEC, A, full, child, owner)
    assert (saving.money.instance_ids, '"owner"' in saving.steps[0].command) == (("a",), True)
    assert at_once(SPEC, A, full, child, replace(owner, last_call_s=NOW)) == []


def test_actor_on_one_host_keeps_its_whole_replica():
    one, hosts = using("s0", SLICE, TPU=1), [instance(f"s{n}", SLICE, replica_id="r") for n in "01"]
    held = [one, *hosts, actor(one, {"TPU": 1})]
    assert amounts(at_once(SPEC, *held, node("s1", SLICE, idle_s=900))) == [(Kind.LEFT_OVER, 10)]
    assert at_once(SPEC, *held, node("s1", SLICE)) == []


def test_idle_node_that_goes_anyway_is_not_part_of_the_saving():
    (saving,) = at_once(SPEC, A, node("idle", GPU, idle_s=5), actor(A, TENTH))
    assert saving.money.instance_ids == ("a",)


def test_forgotten_actor_is_found_beside_rays_own_autoscaler():
    (saving,) = at_once(empty_spec("", "read-only"), A, actor(A, TENTH), unmanaged=["a"])
    assert (saving.money.instance_ids, saving.money.estimated) == (("a",), True)


def test_on_vertex_the_pool_must_be_shrunk_as_well():
    spec = on_provider(spec_of(replace(GPU, min_workers=1)), "vertex")
    idle = [node(name, GPU, idle_s=5000) for name in "yz"]
    (saving,) = at_once(spec, A, *idle, actor(A, TENTH))
    assert saving.money.per_hour == 24
    assert saving.steps[-1].command == "heliostat cluster update test --count gpu=1"
    assert at_once(spec, A, *idle) == []
    (saving,) = at_once(spec, *idle)
    assert (saving.kind, saving.money.per_hour) == (Kind.MAY_NOT_REMOVE, 12)
    assert saving.steps[-1].command == "heliostat cluster update test --count gpu=1"


@pytest.mark.parametrize("for_s", [60, 5000])
@pytest.mark.parametrize(
    ("cause", "advice"),
    [
        ("lost", "kubectl -n ml delete pod a"),
        ("undeletable", "kubectl -n ml delete pod a"),
        ("unmanaged", "Shut down"),
        ("faulty", "heliostat check"),
        ("paused", "heliostat resume"),
        ("no budget", "max_concurrent_drains: 1"),
        ("scale up only", "--mode active"),
    ],
)
def test_machine_that_may_not_be_removed_is_listed_once_that_has_lasted(cause, advice, for_s):
    spec = replace(on_provider(spec_of(GPU, idle_timeout_s=1), "kuberay"), namespace="ml")
    idle, without = node("a", GPU, idle_s=for_s), replace(spec, node_types={"cpu": CPU})
    spec, things, options = {
        "lost": (spec, [instance("a", GPU, "LOST", state_time_s=NOW - for_s)], {}),
        "undeletable": (without, [idle, instance("a", GPU, hindrance=WaitReason.UNDELETABLE)], {}),
        "unmanaged": (spec, [idle], {"unmanaged": ["a"]}),
        "faulty": (replace(without, set_aside=("gpu",)), [idle], {}),
        "paused": (spec, [idle], {"standing": WriteStatus(pause=Pause("", NOW - for_s, None))}),
        "no budget": (spec_of(GPU, idle_timeout_s=1, max_concurrent_drains=0), [idle], {}),
        "scale up only": (spec, [idle], {"standing": WriteStatus(Mode.SCALE_UP_ONLY)}),
    }[cause]
    found = savings_for(spec, *things, **options)
    assert [(x.kind, x.money.instance_ids, advice in str(x.steps)) for x in found] == (
        [(Kind.MAY_NOT_REMOVE, ("a",), True)] if for_s > 60 else []
    )


def quarters(count, kind=GPU, **options):
    return [using(f"{kind.name}{n}", kind, CPU=1, GPU=1, **options) for n in range(count)]


@pytest.mark.parametrize(("count", "minimum", "freed"), [(4, 0, 3), (9, 0, 6), (4, 3, 1)])
def test_thinly_spread_work_fits_on_fewer_nodes(count, minimum, freed):
    first, *_ = savings_for(spec_of(replace(GPU, min_workers=minimum)), *quarters(count))
    assert amounts([first]) == [(Kind.FEWER_NODES, 12 * freed)]


def test_work_is_divided_only_where_its_holders_are_known():
    nodes = [using(f"n{n}", GPU=3) for n in range(4)]
    assert savings_for(SPEC, *nodes) == []
    holders = [actor(each, {"GPU": 3}, job=RUNNING, count=3) for each in nodes]
    assert amounts(savings_for(SPEC, *nodes, *holders)) == [(Kind.FEWER_NODES, 12)]


def test_fractions_of_a_gpu_are_not_added_up_across_devices():
    nodes = [using(f"n{n}", GPU=1.8) for n in range(2)]
    holders = [actor(each, {"GPU": 1.8}, job=RUNNING, count=3) for each in nodes]
    assert savings_for(SPEC, *nodes, *holders) == []
    nodes = [using(f"n{n}", GPU=0.6) for n in range(6)]
    assert amounts(savings_for(SPEC, *nodes))[0] == (Kind.FEWER_NODES, 4 * 12)


@pytest.mark.parametrize(("idle_h", "saved"), [((30, 30, 1), 24), ((1, 1, 1), 0)])
def test_minimum_that_short_peaks_may_use_is_kept(idle_h, saved):
    nodes = [node(f"n{n}", GPU, idle_s=each * HOUR_S) for n, each in enumerate(idle_h)]
    booked = {Account("gpu", Activity.IDLE_MINIMUM, False): Amount(2.9 * HOUR_S, 1)}
    ledger = Ledger([Hour(HOUR_S, booked)] * 30)
    found = savings_for(spec_of(replace(GPU, min_workers=3)), *nodes, ledger=ledger)
    assert sum(each.money.per_hour for each in found) == saved


OTHER_MODEL = replace(GPU, name="l4", labels={"ray.io/accelerator-type": "L4"})
H100 = replace(GPU, labels={"ray.io/accelerator-type": "H100"})
SPOT = replace(GPU, name="spot", price_per_hour=11, labels={"ray.io/market-type": "spot"})


@pytest.mark.parametrize(
    ("spec", "things"),
    [
        (SPEC, [using(name, CPU=20, GPU=1) for name in "ab"]),
        (SPEC, [using(name) for name in "ab"]),
        (SPEC, quarters(2, extra={f"bundle_group_{'a' * 36}": 1000})),
        (SPEC, [using(x, extra={f"node:{x}": 1}, GPU=1, **{f"node:{x}": 0.01}) for x in "ab"]),
        (
            SPEC,
            [
                using(x, extra={"object_store_memory": 40}, GPU=1, object_store_memory=39)
                for x in "ab"
            ],
        ),
        (SPEC, [*quarters(2), tasks(6, {"GPU": 1})]),
        (spec_of(H100, OTHER_MODEL), [*quarters(1, H100), *quarters(1, OTHER_MODEL)]),
        (spec_of(GPU, SPOT), [*quarters(1), using("s", SPOT, GPU=3, CPU=1)]),
    ],
)
def test_work_that_cannot_move_or_does_not_fit_is_left_where_it_is(spec, things):
    found = savings_for(spec, *things)
    assert [each for each in found if "smaller shape" not in each.summary] == []


@pytest.mark.parametrize(("ray_version", "word"), [("2.47.1", "COMPACT"), ("2.61.0", "PACK")])
def test_serve_is_told_its_compaction(ray_version, word):
    nodes = quarters(4)
    replicas = [actor(each, {"GPU": 1}, job=RUNNING, app="chat") for each in nodes]
    (saving,) = savings_for(SPEC, *nodes, *replicas, ray_version=ray_version)
    warning, step = saving.steps
    assert "ends every job and actor" in warning.text
    assert step.config == f"export RAY_SERVE_USE_{word}_SCHEDULING_STRATEGY=1"


def test_cheaper_type_is_named_only_while_it_has_room():
    small = node_type("small", {"CPU": 8, "GPU": 1}, price=3)
    (saving,) = savings_for(spec_of(GPU, small), *quarters(1), ray_version="2.61.0")
    assert amounts([saving]) == [(Kind.NODE_SHAPE, 9)]
    assert saving.steps[0].config == 'label_selector={"ray.io/node-group": "small"}'
    full = spec_of(GPU, replace(small, max_workers=1))
    found = savings_for(full, *quarters(1), node("s", small))
    assert Kind.NODE_SHAPE not in dict(amounts(found))


def test_shape_that_the_config_lacks_is_described_and_estimated():
    (saving,) = savings_for(spec_of(GPU), *quarters(1))
    assert (amounts([saving]), saving.money.estimated) == ([(Kind.NODE_SHAPE, 9)], True)
    assert saving.steps[0].config.endswith("\n    resources: {CPU: 8, GPU: 1}")


def test_smaller_shape_can_hold_as_much_as_the_type_that_it_copies():
    (saving,) = savings_for(spec_of(replace(GPU, max_workers=2)), *quarters(1))
    assert "gpu-small:\n    max_workers: 8\n" in saving.steps[0].config


@pytest.mark.parametrize(("unused", "is_listed"), [(0.05, False), (0.7, True)])
def test_smaller_shape_is_not_advised_for_a_type_that_is_usually_full(unused, is_listed):
    parts = {Activity.BUSY: 1 - unused, Activity.IDLE_UNUSED: unused}
    booked = {Account("gpu", key, False): Amount(n * HOUR_S, n * 12) for key, n in parts.items()}
    ledger = Ledger([Hour(HOUR_S, booked)] * 30)
    assert bool(savings_for(spec_of(GPU), *quarters(1), ledger=ledger)) == is_listed


@pytest.mark.parametrize(("count", "kind"), [(1, Kind.NODE_SHAPE), (4, Kind.FEWER_NODES)])
@pytest.mark.parametrize(
    ("held", "unused", "busy_h", "is_listed"),
    [(0.95, 0.05, 30, False), (0.95, 0.05, 2, False), (0.25, 0.75, 2, True), (50, 0.75, 30, True)],
)
def test_end_of_a_job_that_filled_its_nodes_is_not_moved(
    count, kind, held, unused, busy_h, is_listed
):
    parts = {Activity.BUSY: held * count, Activity.IDLE_UNUSED: unused * count}
    booked = {Account("gpu", key, False): Amount(n * HOUR_S, n * 12) for key, n in parts.items()}
    ledger = Ledger([Hour(HOUR_S, {})] * (30 - busy_h) + [Hour(HOUR_S, booked)] * busy_h)
    spec = spec_of(GPU, node_type("small", {"CPU": 8, "GPU": 1}, price=3))
    found = savings_for(spec, *quarters(count), ledger=ledger)
    assert [each.kind for each in found] == [kind] * is_listed


def test_advice_to_move_work_that_cannot_be_seen_says_so():
    nodes = quarters(2)
    holders = [actor(each, {"GPU": 1}, job=RUNNING) for each in nodes]
    for known in range(3):
        (saving,) = savings_for(SPEC, *nodes, *holders[:known])
        assert any("cannot see what this work is" in x for x in saving.evidence) == (known < 2)


def test_actor_that_reserves_nothing_stays_beside_one_that_reserves_a_gpu():
    nodes = quarters(2)
    sized = [actor(each, {"GPU": 1}, job=RUNNING) for each in nodes]
    unsized = [actor(each, {}, "cache", RUNNING) for each in nodes]
    assert savings_for(SPEC, *nodes, *sized)
    assert savings_for(SPEC, *nodes, *sized, *unsized) == []


def test_tasks_and_actors_of_any_size_are_not_advised_to_start_again():
    nodes = quarters(2)
    for held, more in (({"GPU": 1}, {"kind": HolderKind.TASK}), ({}, {})):
        holders = [actor(each, held, job=RUNNING, **more) for each in nodes]
        assert savings_for(SPEC, *nodes, *holders) == []
        assert savings_for(SPEC, *nodes, *(replace(each, internal=True) for each in holders))


def test_replicas_with_a_limit_for_each_node_are_left_where_they_are():
    for free, is_listed in ((0, False), (UNIT, True)):
        limit = {f"{IMPLICIT_PREFIX}app:Model": free}
        nodes = [replace(each, available={**each.available, **limit}) for each in quarters(2)]
        assert bool(savings_for(SPEC, *nodes)) == is_listed


def test_advice_that_would_give_up_a_zone_says_so():
    label = "ray.io/availability-zone"
    for zones, end in (("aa", "one node"), ("ab", "(if it need not be in 2 zones)")):
        pairs = zip(quarters(2), zones, strict=True)
        nodes = [replace(each, labels={**each.labels, label: zone}) for each, zone in pairs]
        assert savings_for(SPEC, *nodes)[0].summary.endswith(end)


def test_forgotten_holder_of_gpus_on_a_node_that_stays_gets_a_note_and_no_money():
    full = using("full", GPU=4)
    held = [actor(full, {"GPU": 1}, "live", RUNNING), actor(A, TENTH)]
    for fields, count in (({}, 1), ({"last_call_s": NOW}, 0)):
        inputs = inputs_for(SPEC, A, full, *held, actor(full, {"GPU": 3}, "old", **fields))
        found = advise(inputs)
        assert [each.money.instance_ids for each in found] == [("a",)]
        notes = beside_other_work(inputs, found)
        assert ["actor old" in x and "3 of 4 GPUs" in x for x in notes] == [True] * count


def test_busy_cluster_with_a_last_node_half_full_gets_no_advice():
    full = [using(f"n{n}", CPU=4, GPU=4) for n in range(5)]
    assert savings_for(SPEC, *full, *quarters(1), using("c", CPU, CPU=5)) == []


def random_cluster(rng):
    types = [replace(each, min_workers=rng.choice([0, 0, 2, 5])) for each in (GPU, CPU)]
    spare = [{"resources": {"GPU": 2}}] * rng.randrange(2)
    things, booked = [], {}
    for n in range(rng.randrange(1, 14)):
        kind, state = rng.choice(types), rng.randrange(5)
        used = rng.choice(
            [{"CPU": 1}, {"CPU": 5}, {"GPU": 1} if kind.name == "gpu" else {"CPU": 8}]
        )
        busy = using(f"n{n}", kind, **used)
        things += [
            [busy],
            [busy, actor(busy, used, f"a{n}", ENDED._replace(id=str(rng.randrange(3))))],
            [node(f"n{n}", kind, idle_s=10**5)],
            [using(f"n{n}", kind, {"object_store_memory": 9}, object_store_memory=1)],
            [instance(f"n{n}", kind, "LOST", state_time_s=0)],
        ][state]
        idle = rng.choice([Activity.IDLE_MINIMUM, Activity.IDLE_SPARE])
        hour = Amount(HOUR_S, kind.price_per_hour)
        for activity in (idle, idle) if state == 2 else (Activity.BUSY, Activity.IDLE_UNUSED):
            account = Account(kind.name, activity, False)
            booked[account] = booked.get(account, Amount()).plus(hour, 0.5)
    ledger = Ledger([Hour(HOUR_S, booked)] * 30)
    bill = sum(each.money for each in booked.values())
    return inputs_for(configured(*types, spare=spare), *things, ledger=ledger), bill


def test_no_node_is_counted_twice_and_the_total_stays_within_the_bill():
    kinds = set()
    for seed in range(150):
        inputs, bill = random_cluster(random.Random(seed))
        found = advise(inputs)
        ids = [key for each in found for key in each.money.instance_ids]
        money = [each.money.per_hour for each in found]
        assert len(ids) == len(set(ids)), seed
        assert sum(money) <= bill + 1e-9, seed
        assert money == sorted(money, reverse=True), seed
        kinds.update(each.kind for each in found)
    assert kinds == set(Kind) - {Kind.IDLE_TIMEOUT}


def test_ten_thousand_nodes_are_advised_on():
    nodes = quarters(10_000)
    holders = [actor(each, {"CPU": 1, "GPU": 1}, each.instance_id) for each in nodes[:4000]]
    spec = spec_of(replace(GPU, max_workers=10_000), max_workers=10_000)
    found = savings_for(spec, *nodes, *holders)
    assert amounts(found) == [(Kind.FEWER_NODES, 4500 * 12), (Kind.LEFT_OVER, 4000 * 12)]
    assert max(len(step.command) for each in found for step in each.steps) < 2**17
