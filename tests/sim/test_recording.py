"""The recording's format, and what a replay makes of it."""

import contextlib
import gzip
import math
from pathlib import Path

import pytest

from heliostat.errors import InvalidInputError, LimitExceededError, RefusedError
from heliostat.model.demand import Strategy
from heliostat.model.fleet import Fleet, Instance, InstanceState, InstanceTable
from heliostat.model.reason import Code, Reason
from heliostat_sim.controller import HeliostatController
from heliostat_sim.random_streams import Span
from heliostat_sim.ray.jobs import JobKind
from heliostat_sim.recording.boots import BootWatch
from heliostat_sim.recording.file import Reader, Writer
from heliostat_sim.recording.records import BootRecord, Sample, line_of
from heliostat_sim.recording.replay import load_recording
from heliostat_sim.recording.sampler import Sampler
from heliostat_sim.results import measure
from heliostat_sim.workloads.file import parse_workload
from tests.support.values import (
    NOW,
    bundle,
    gang,
    label,
    node,
    node_type,
    snapshot_of,
    spec_of,
    tasks,
)

CPU = node_type("cpu", {"CPU": 4}, 10, price=1)
SPEC = spec_of(CPU, node_type("gpu", {"CPU": 4, "GPU": 1}, 3, price=3))
GROUP = "ab" * 18
HEADER = b'{"format":"heliostat-recording","version":1}\n'


@pytest.fixture
def path(tmp_path):
    return tmp_path / "load.gz"


def append(path, *writes, max_bytes=2**30):
    with contextlib.closing(Writer(path, max_bytes)) as writer:
        for lines in writes:
            writer.append(lines)


def record(path, snapshots):
    """One session. `snapshots` are by seconds after `NOW`."""
    sampler = Sampler()
    append(path, *(line_of(sampler.sample(each, NOW + s)) for s, each in snapshots.items()))


def times(path):
    with path.open("rb") as file:
        return [sample.time_s for sample in Reader(file, "it").samples()]


def replayed(path):
    workload = load_recording(path)
    simulation, _ = workload.begin(SPEC, None)
    simulation.run_for(workload.duration_s)
    return simulation


def jobs_of(path):
    """When each arrives, and for how long it runs."""
    simulation = replayed(path)
    return [(job.submit_s - simulation.start_s, job.work.duration_s) for job in simulation.ray.jobs]


def using(cpus, *others):
    used = node("n", CPU, free={"CPU": 4 - cpus}) if cpus else node("n", CPU, idle_s=1)
    return snapshot_of(used, *others)


def test_a_file_cut_anywhere_keeps_its_whole_writes_and_takes_more(path):
    append(path, line_of(Sample(1)))
    first = path.stat().st_size
    append(path, line_of(Sample(2)))
    whole = path.read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        kept = [1] if size >= first else []
        assert not kept or times(path) == kept
        append(path, line_of(Sample(3)))
        assert times(path) == [*kept, 3]
    assert gzip.decompress(path.read_bytes()) == HEADER + b'{"time_s":1}\n{"time_s":3}\n'


def test_the_limit_is_never_passed(path):
    with pytest.raises(LimitExceededError, match="limit of 300 bytes"):
        append(path, *(line_of(Sample(n)) for n in range(1, 100)), max_bytes=300)
    assert 250 < path.stat().st_size <= 300
    assert times(path)[:3] == [1, 2, 3]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"max_workers: 4\n", "is not a recording"),
        (gzip.compress(b"a log\n"), "is not a recording"),
        (gzip.compress(HEADER.replace(b"1", b"2")), "version 2"),
    ],
    ids=["plain text", "other gzip", "later version"],
)
def test_another_file_is_neither_written_to_nor_replayed(path, content, message):
    path.write_bytes(content)
    for use in lambda: append(path, b"{}\n"), lambda: load_recording(path):
        with pytest.raises(InvalidInputError, match=message):
            use()
    assert path.read_bytes() == content


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (b'{"time_s":1}', "fewer than two samples"),
        (b'{"time_s":"noon"}', "not a sample"),
        (b'{"time_s":1,"left":[3]}', "an unknown node or bundle"),
        (b'{"time_s":1,"bundles":[[{"CPU":1}]],"requests":[[0,9999999999]]}', "2,000,000 jobs"),
    ],
)
def test_a_recording_that_makes_no_sense_is_named(path, lines, message):
    append(path, lines)
    with pytest.raises(InvalidInputError, match=message):
        load_recording(path)


def test_a_file_has_one_writer(path):
    with contextlib.closing(Writer(path, 1000)), pytest.raises(RefusedError, match="another"):
        Writer(path, 1000)


def test_damage_in_the_middle_is_reported_and_nothing_after_it_is_removed(path):
    record(path, {0: using(0), 10: using(1)})
    place = path.stat().st_size + 20
    record(path, {20: using(1), 30: using(0)})
    content = bytearray(path.read_bytes())
    content[place] ^= 0xFF
    path.write_bytes(content)
    workload = load_recording(path)
    assert workload.duration_s == 10
    assert "damaged" in workload.caveats[-1]
    with pytest.raises(InvalidInputError, match="damaged"):
        append(path, line_of(Sample(NOW)))
    assert path.read_bytes() == content


def test_work_that_shows_as_running_and_waiting_counts_once(path):
    two = tasks(2, {"CPU": 2})
    record(path, {0: using(0, two), 10: using(4, two), 11: using(4), 30: using(2), 50: using(0)})
    assert jobs_of(path) == [(0, 20), (0, 40)]


def test_work_that_shows_as_neither_for_a_moment_counts_once(path):
    record(path, {0: using(0, tasks(1, {"CPU": 2})), 10: using(0), 11: using(2), 31: using(0)})
    assert jobs_of(path) == [(0, 20)]


def test_a_queue_that_shrinks_on_full_nodes_is_work_taking_turns(path):
    queue = {s: using(4, tasks(n, {"CPU": 4})) for s, n in ((0, 2), (10, 1), (25, 0))}
    record(path, queue | {45: using(0)})
    assert sorted(jobs_of(path)) == [(0, 10), (0, 15), (0, 20)]


def test_work_that_replaces_work_of_another_size_counts_once_and_has_run(path):
    small, large = tasks(4, {"CPU": 1}), tasks(1, {"CPU": 4})
    record(path, {0: using(0, small, large), 10: using(4, large), 30: using(4), 45: using(0)})
    assert sorted(jobs_of(path)) == [(0, 15), *[(0, 20)] * 4]


@pytest.mark.parametrize("lag_s", [0, 1])
def test_a_larger_job_that_replaces_a_smaller_one_is_not_taken_for_two(path, lag_s):
    small, large = tasks(1, {"CPU": 2}), tasks(1, {"CPU": 3})
    samples = {0: using(0, small, large), 10: using(2, large), 30: using(3, large)}
    record(path, samples | {30 + lag_s: using(3), 45: using(0)})
    assert sorted(jobs_of(path)) == [(0, 15), (0, 20)]


def test_a_queue_that_drops_out_of_one_report_is_not_new_work(path):
    three, one = (tasks(n, {"CPU": 4}) for n in (3, 1))
    samples = {0: using(0, three), 5: using(4, tasks(2, {"CPU": 4})), 15: using(4)}
    record(path, samples | {16: using(4, one), 25: using(4), 35: using(0)})
    assert jobs_of(path) == [(0, 10)] * 3


def test_work_that_came_and_went_between_two_samples_has_run(path):
    record(path, {0: snapshot_of(tasks(1, {"CPU": 1})), 20: using(0), 90: using(0)})
    assert jobs_of(path) == [(0, 0)]


def test_withdrawn_work_does_not_end_running_work_that_it_could_not_replace(path):
    stuck = tasks(1, {"GPU": 1}), tasks(1, {"CPU": 1}, label("zone", "nowhere"))
    record(path, {0: using(4), 10: using(4, *stuck), 20: using(4), 50: using(0)})
    assert jobs_of(path) == [(0, 50), (10, math.inf), (10, math.inf)]


def test_results_that_keep_a_node_busy_belong_to_the_task_that_made_them(path):
    busy = node("n", CPU, free={"CPU": 4})
    starting_a_worker, holding = snapshot_of(busy, tasks(1, {"CPU": 1})), snapshot_of(busy)
    record(path, {0: starting_a_worker, 9: using(1), 19: holding, 79: using(0)})
    [job] = replayed(path).ray.jobs
    assert (job.work.duration_s, job.work.objects_s) == (10, 60)


def fleet_joining(decision_id="d-1", **times):
    """For each instance, when the provider first listed it and when its node joined."""
    facts = "cpu", InstanceState.RUNNING, Reason(Code.JOINED, ""), 0, 0
    return Fleet(
        InstanceTable(
            Instance(name, *facts, *each, decision_id=decision_id) for name, each in times.items()
        )
    )


@pytest.mark.parametrize(("decision_id", "join_s"), [("", 110), ("", 112), ("d-1", 110.01)])
def test_a_machine_that_is_first_seen_with_its_node_gives_no_boot_time(decision_id, join_s):
    assert BootWatch(began_s=100).news(fleet_joining(decision_id, new=(110, join_s))) == []


def test_a_boot_of_another_autoscaler_is_noted():
    watch = BootWatch(began_s=100)
    assert watch.news(fleet_joining("", new=(110, None))) == []
    assert watch.news(fleet_joining("", new=(110, 140))) == [BootRecord("cpu", 30)]


def test_each_boot_is_noted_once_and_a_node_that_was_only_found_is_not():
    watch = BootWatch(began_s=100)
    assert watch.news(fleet_joining(found=(5, 101), slow=(90, None))) == []
    later = fleet_joining(found=(5, 101), slow=(90, 130), quick=(128, 129))
    assert watch.news(later) == [BootRecord("cpu", 40), BootRecord("cpu", 1)]
    assert watch.news(later) == []


def test_a_replay_boots_each_type_as_it_did_and_leaves_out_a_shortage(path):
    boots = [BootRecord("cpu", s) for s in (10, 12, 14)] + [
        BootRecord("gpu", s) for s in (90, 4000)
    ]
    append(path, line_of(Sample(NOW, first=True)), line_of(Sample(NOW + 5000, boots=boots)))
    workload = load_recording(path)
    assert {name: each.boot for name, each in workload.supplies.items()} == {
        "cpu": Span(12, 14),
        "gpu": Span(90, 270),
    }
    assert workload.default_supply.boot.median_s == 14


def test_a_recording_of_real_ray_replays_its_jobs_and_its_node_time():
    """14 tasks of 1 CPU and 5 of 2 CPUs took turns on two nodes, which existed for 148 s in all."""
    workload = load_recording(Path(__file__).with_name("recording-19-tasks.gz"))
    spec = spec_of(node_type("small", {"CPU": 4}, 2, price=3600), idle_timeout_s=5)
    simulation, _ = workload.begin(spec, HeliostatController())
    simulation.run_for(workload.duration_s)
    outcome = measure(simulation)
    assert {name: (w.jobs, w.never_ran) for name, w in outcome.waits_by_name.items()} == {
        "{1 CPU}": (14, 0),
        "{2 CPU}": (5, 0),
    }
    assert outcome.cost.total == pytest.approx(148, rel=0.1)


def test_use_that_never_queued_is_split_as_it_ends(path):
    record(path, {0: using(0), 5: using(3), 15: using(2), 35: using(0)})
    assert jobs_of(path) == [(5, 10), (5, 30)]


def test_work_that_never_started_is_withdrawn_when_it_was(path):
    record(path, {0: using(0, tasks(1, {"GPU": 1})), 40: using(0), 90: using(0)})
    waits = measure(replayed(path)).waits
    assert (waits.never_ran, waits.max_s) == (1, 40)


def test_a_group_is_replayed_once_with_its_strategy_and_without_the_work_inside(path):
    reserved = {"CPU": 4, f"CPU_group_0_{GROUP}": 3, f"CPU_group_{GROUP}": 3}
    inside = tasks(5, {f"CPU_group_{GROUP}": 1})
    waiting = using(0, gang("STRICT_SPREAD", {"CPU": 3}, id=GROUP), inside)
    placed = snapshot_of(node("n", CPU, free={"CPU": 1}, total=reserved), inside)
    record(path, {0: waiting, 9: using(0), 10: placed, 70: using(0)})
    [job] = replayed(path).ray.jobs
    assert (job.work.strategy, job.work.bundles) == (Strategy.STRICT_SPREAD, (bundle({"CPU": 3}),))
    assert job.work.duration_s == 60


def test_ties_to_single_nodes_are_dropped_and_the_floor_is_kept(path):
    pinned = tasks(1, {"GPU": 1, "node:10.0.0.9": 0.01}, label("ray.io/node-id", "f00"))
    floor = (tasks(7, {"CPU": 1}, label("zone", "a")),)
    record(path, dict.fromkeys((0, 5), snapshot_of(pinned, floor=floor)))
    demand = replayed(path).ray.demand()
    assert (demand.requests, demand.floor) == ((tasks(1, {"GPU": 1}),), floor)


def test_a_node_that_is_busy_with_nothing_reserved_is_replayed_as_an_empty_actor(path):
    record(path, {0: snapshot_of(node("n", CPU, free={"CPU": 4})), 20: using(0)})
    [job] = replayed(path).ray.jobs
    assert (job.work.kind, job.work.bundles, job.work.duration_s) == (
        JobKind.ACTOR,
        (bundle({}),),
        20,
    )


@pytest.mark.parametrize(
    ("gap_s", "expected"), [(200, [(0, math.inf)]), (5000, [(0, 10), (5010, math.inf)])]
)
def test_work_goes_on_across_a_restart_but_not_across_a_long_gap(path, gap_s, expected):
    record(path, {0: using(4), 10: using(4)})
    record(path, {10 + gap_s: using(4), 20 + gap_s: using(4)})
    assert jobs_of(path) == expected
    assert "1 gap" in load_recording(path).caveats[-1]


def test_replaying_a_recording_of_the_model_gives_about_the_same_run(path):
    text = """
        version: 1
        duration: 30m
        work:
          - {name: a, resources: {CPU: 1}, every: 10m, count: 70, runs: {median: 80s, p95: 3m}}
          - {name: b, resources: {CPU: 2, GPU: 1}, at: 3m, count: 9, runs: {median: 4m, p95: 6m}}
    """
    original, _ = parse_workload(text, "w").begin(SPEC, HeliostatController())
    snapshots = {}
    for second in range(1801):
        snapshots[second] = original.ray.snapshot()
        original.run_for(1)
    record(path, snapshots)
    copy, _ = load_recording(path).begin(SPEC, HeliostatController())
    copy.run_for(1800)
    real, again = measure(original), measure(copy)
    assert again.cost.total == pytest.approx(real.cost.total, rel=0.1)
    assert again.waits.jobs == pytest.approx(real.waits.jobs, rel=0.05)
    assert again.waits.p95_s == pytest.approx(real.waits.p95_s, rel=0.15)


def test_a_recording_of_version_1_from_real_ray_still_opens():
    workload = load_recording(Path(__file__).with_name("recording-v1.gz"))
    simulation, _ = workload.begin(SPEC, None)
    simulation.run_for(workload.duration_s)
    assert [(job.work.kind, job.work.bundles) for job in simulation.ray.jobs] == [
        *[(JobKind.TASK, (bundle({"CPU": 1}),))] * 3,
        (JobKind.GROUP, (bundle({"CPU": 0.5}),) * 2),
    ]
