"""Seeded random cases, each judged by the benchmark's referee, which shares no code with us."""

import json
import random
from collections import Counter
from unittest import mock

import pytest

from benchmarks.planning import cases
from benchmarks.planning.bound import demand_of, lower_bound
from benchmarks.planning.builder import ACCELERATOR, MARKET, Builder, shape, where
from benchmarks.planning.case import load_case
from benchmarks.planning.machines import AWS
from benchmarks.planning.referee import verify
from heliostat.config.loading import load_config
from heliostat.config.snapshot_file import load_state
from heliostat.planner.offline import fleet_of_nodes
from heliostat.planner.packing import linear_program
from heliostat.planner.plan import make_plan
from heliostat.wire.plan import write_plan
from heliostat_cli.commands.plan.offline import node_names
from heliostat_cli.commands.plan.report import plan_data
from tests.support.values import NOW


def random_bundle(rng):
    gpu = rng.choice([0, 0, 0, 0, 0.25, 0.3, 0.5, 0.6, 1, 1, 2, 4])
    return shape(rng.choice([0.5, 1, 1, 2, 3, 7, 16]), rng.choice([0, 0, 1, 2.5, 9, 40]), gpu)


def random_rules(rng):
    choices = [where(MARKET, "spot", negate=True), where(ACCELERATOR, "T4", "A10G")]
    return [rule for rule in choices if rng.random() < 0.1]


def random_case(seed, *, tight):
    rng = random.Random(seed)
    case = Builder(rng)
    for name in rng.sample(sorted(AWS), rng.randint(1, 7)):
        case.offer(name, limit=rng.randint(1, 12) if tight else 50_000, spot=rng.random() < 0.2)
    names = [name for name in case.types if name != "head"]
    room = {name: case.types[name]["max_workers"] for name in names}
    for name in rng.choices(names, k=rng.choice([0, 3, 12])):
        if room[name]:
            room[name] -= 1
            work = [random_bundle(rng) for _ in range(rng.randint(1, 6))]
            idle_s = rng.choice([0, 0, 30, 900])
            case.node(name, [] if idle_s else work, idle_s)
    if rng.random() < 0.3:
        case.types[rng.choice(names)]["min_workers"] = 1
    if tight:
        case.max_workers = len(case.nodes) + rng.randint(0, 15)
    for _ in range(rng.choice([0, 1, 3, 6, 50])):
        case.tasks(rng.choice([1, 2, 7, 40, 300]), random_bundle(rng), *random_rules(rng))
    for _ in range(rng.choice([0, 0, 1, 4])):
        strategy = rng.choice(["PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"])
        bundles = [random_bundle(rng)] * rng.randint(1, 3) + [random_bundle(rng)] * rng.randint(
            0, 2
        )
        rules = random_rules(rng)
        for _ in range(rng.choice([1, 1, 5])):
            case.gang(strategy, bundles, *rules)
    return case


def planned(case, folder):
    """The plan as `heliostat plan` prints it, and the referee's verdict."""
    case.write(folder)
    spec, snapshot = (
        load_config(folder / "cluster.yaml").spec,
        load_state(folder / "state.json", NOW),
    )
    plan = make_plan(spec, fleet_of_nodes(spec, snapshot), snapshot, NOW)
    data = json.loads(json.dumps(plan_data(write_plan(plan, NOW, 0), node_names(snapshot))))
    return data, verify(load_case(folder), data)


def reserves_whole_devices(case):
    """A known limit: a STRICT_PACK group whose fractions span devices shares only one of them."""
    packed = [gang["requests"] for gang in case.gangs if "STRICT_PACK" in gang["details"]]
    return any(sum(b["resourcesBundle"].get("GPU", 0) % 1 for b in each) > 1 for each in packed)


def carry_out(case, plan):
    """Make the plan's nodes join, empty, and take its removals away."""
    for name, hosts in plan["launch"].items():
        for _ in range(hosts):
            case.node(name)
            case.nodes[-1]["status"] = "IDLE"
    case.nodes = [node for node in case.nodes if node["instanceId"] not in plan["terminate"]]


@pytest.mark.parametrize("tight", [False, True], ids=["roomy", "tight"])
@pytest.mark.parametrize("seed", range(40))
@pytest.mark.slow
def test_plan_is_valid_repeatable_and_not_made_twice(seed, tight, tmp_path):
    case = random_case(seed, tight=tight)
    plan, verdict = planned(case, tmp_path)
    assert verdict["faults"] == []
    assert verdict["neglected_requests"] == 0 or (tight and reserves_whole_devices(case))
    assert planned(case, tmp_path)[0] == plan
    unmet = Counter()
    for each in plan["unmet"]:
        unmet[each["kind"]] += each["count"]
        assert tight or each["code"] in ("NO_TYPE_FITS", "NO_LABEL_MATCH")
    for kind in ("request", "gang"):
        placed, wanted = verdict[f"{kind}s_placed_of"]
        assert unmet[kind] == wanted - placed
    carry_out(case, plan)
    again, verdict = planned(case, tmp_path)
    assert (verdict["faults"], again["launch"]) == ([], {})


@pytest.mark.parametrize("name", [*cases.FAMILIES, "shapes_200", "requests_1000000"])
@pytest.mark.slow
def test_price_is_close_to_the_proven_bound(name, tmp_path):
    _, verdict = planned(cases.build(name, 99), tmp_path)
    assert (verdict["faults"], verdict["neglected_requests"]) == ([], 0)
    if name == "tight_limits":
        assert verdict["gangs_placed_of"] == [3, 3]
        assert verdict["requests_placed_of"][0] > 1200
    else:
        case = load_case(tmp_path)
        bound = lower_bound(case, demand_of(case))["dollars_per_hour"]
        assert verdict["complete"]
        assert bound - 1e-3 <= verdict["dollars_per_hour"] <= bound * 1.02


@pytest.mark.parametrize("name", ["everything", "shapes_200"])
def test_greedy_plan_stands_in_when_the_solver_fails(name, tmp_path):
    best = planned(cases.build(name, 99), tmp_path)[1]
    with mock.patch.object(linear_program, "MAX_SIMPLEX_STEPS", 0):
        fallback = planned(cases.build(name, 99), tmp_path)[1]
    assert (fallback["faults"], fallback["complete"]) == ([], True)
    assert best["dollars_per_hour"] < fallback["dollars_per_hour"]


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (lambda plan: plan["placements"][0]["bundles"][0].update(count=10**6), "capacity"),
        (lambda plan: plan["launch"].clear(), "launch"),
        (lambda plan: plan["terminate"].append("i-00000000000000000"), "terminate"),
    ],
)
def test_referee_catches_a_spoilt_plan(spoil, fault, tmp_path):
    plan, _ = planned(cases.build("small_burst", 99), tmp_path)
    spoil(plan)
    assert verify(load_case(tmp_path), plan)["faults"][0].startswith(fault)
