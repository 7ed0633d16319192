"""Workload files, and the work that they give."""

import pytest

from heliostat.config.loading import load_config
from heliostat.errors import InvalidInputError
from heliostat.model.demand import matches
from heliostat_sim.random_streams import Span
from heliostat_sim.workloads.file import load_workload, parse_workload
from tests.support.programs import ROOT
from tests.support.values import GIB, bundle, label, node_type, spec_of, tasks

EXAMPLES = ROOT / "examples" / "workloads"
SPEC = spec_of(node_type("cpu", {"CPU": 10}))
ONE = "name: a, resources: {CPU: 1}"


def text(*entries, duration="1h", extra=""):
    work = "".join(f"  - {{{entry}}}\n" for entry in entries)
    return f"version: 1\nduration: {duration}\nwork:\n{work}{extra}"


def run(*entries, nodes=10, seed=0, duration="1h"):
    """On a cluster of a fixed size."""
    workload = parse_workload(text(*entries, duration=duration), "w.yaml")
    simulation, jobs = workload.begin(SPEC, None, seed)
    simulation.provider.add("cpu", nodes)
    simulation.run_for(workload.duration_s)
    return simulation, jobs


def submitted(simulation, name="a"):
    jobs = (job for job in simulation.ray.jobs if job.work.name == name)
    return [job.submit_s - simulation.start_s for job in jobs]


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.yaml")), ids=lambda path: path.stem)
def test_each_example_has_a_priced_config_that_its_work_fits(path):
    workload, config = load_workload(path), load_config(EXAMPLES / "configs" / path.name)
    types = config.spec.node_types
    assert not config.warnings
    assert all(each.price_per_hour for each in types.values())
    assert workload.supplies.keys() <= types.keys()
    for shape, [selector] in workload.load_s:
        assert any(
            matches(selector, each.labels) and all(each.resources.get(k, 0) >= n for k, n in shape)
            for each in types.values()
        )


def test_batches_repeat_until_their_end():
    simulation, jobs = run(f"{ONE}, at: 5m, every: 10 min, until: 25m, count: 2, runs: 1s")
    assert (submitted(simulation), jobs) == ([300, 300, 900, 900], 4)


def test_a_pipeline_releases_work_as_earlier_work_ends():
    simulation, jobs = run(
        f"{ONE}, count: 3, concurrency: 2, runs: 10s",
        "name: b, resources: {CPU: 1}, after_each: a, count: 2, runs: 1m",
        "name: c, resources: {CPU: 1}, after_all: b, runs: 1s",
    )
    assert submitted(simulation) == [0, 0, 10]
    assert submitted(simulation, "b") == [10, 10, 10, 10, 20, 20]
    assert (submitted(simulation, "c"), jobs) == ([80], 10)


def test_an_empty_batch_does_not_hold_up_what_follows():
    simulation, _ = run(
        f"{ONE}, count: 0, runs: 1s",
        "name: b, resources: {CPU: 1}, after_each: a, runs: 1s",
        "name: c, resources: {CPU: 1}, after_all: b, runs: 1s",
    )
    assert submitted(simulation, "c") == [0]


def test_the_same_work_arrives_whatever_the_cluster_and_the_other_entries():
    def drawn(*others, **options):
        entry = f"{ONE}, per_hour: 20, count: [1, 9], runs: {{median: 1m, p95: 5m}}"
        jobs = run(*others, entry, **options)[0].ray.jobs
        return [(job.submit_s, job.work.duration_s) for job in jobs if job.work.name == "a"]

    other = "name: b, resources: {CPU: 1}, per_hour: 50, runs: 1m"
    assert drawn(nodes=0) == drawn(other, nodes=5) != drawn(seed=1)


def test_arrivals_and_run_times_have_the_stated_distributions():
    entry = f"{ONE}, per_hour: 200, daily: [0, 1], runs: {{median: 100s, p95: 300s}}"
    simulation, jobs = run(entry, duration="1d", nodes=0)
    times_s = sorted(job.work.duration_s for job in simulation.ray.jobs)
    assert jobs == pytest.approx(2400, rel=0.1)
    assert [times_s[jobs // 2], times_s[jobs * 19 // 20]] == pytest.approx([100, 300], rel=0.1)
    by_day = sum(6 * 3600 <= time_s < 18 * 3600 for time_s in submitted(simulation))
    assert by_day / jobs == pytest.approx(0.75, abs=0.05)


def test_replicas_follow_their_levels():
    simulation, jobs = run(f"{ONE}, kind: replicas, levels: [2, 12], every: 10m", duration="16m")
    assert jobs == len(simulation.ray.jobs) == 12
    assert sum(job.is_running for job in simulation.ray.jobs) == 7


def test_requested_resources_last_until_their_end():
    entry = "name: a, kind: request_resources, count: 3, resources: {memory: 2Gi}"
    simulation, _ = run(
        entry, f"{ONE.replace('a,', 'b,')}, kind: request_resources, count: 1, until: 1m"
    )
    assert simulation.ray.demand().floor == (tasks(3, {"memory": 2 * GIB}),)


def test_labels_and_supplies_are_read():
    extra = "provider: {boot: 1m30s, notice: 5s, node_types: {cpu: {capacity: 2}}}"
    entry = f"{ONE}, runs: 1s, labels: {{zone: '!in(b, a)'}}"
    workload = parse_workload(text(entry, extra=extra), "w.yaml")
    supply = workload.supplies["cpu"]
    assert (supply.boot, supply.notice_s, supply.capacity) == (Span(90), 5, 2)
    assert list(workload.load_s) == [bundle({"CPU": 1}, label("zone", "a", "b", negated=True))]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "w.yaml: the file is empty"),
        ("[1]", "must be a mapping"),
        ("duration: 1h", "write `version: 1`"),
        ("version: 2", "line 1: version: this Heliostat reads version 1, not 2"),
        ("available_node_types: {}", "it goes after --config"),
        (text(f"{ONE}, runs: 1s", duration="93d"), "line 2: duration: must be at most 92d"),
        (text(f"{ONE}, runs: 1s", duration="0"), "duration: must be above 0"),
        (text(f"{ONE}, runs: 1s, at: 8:00"), "line 4: work[0].at: must be a time with a unit"),
        (text(f"{ONE}, runs: 1s, at: 2h"), "within the workload's duration"),
        (text(f"{ONE}, run: 1s"), "work[0].run: unknown key (did you mean 'runs'?)"),
        (text(f"{ONE}, runs: {{median: 2m, p95: 1m}}"), "a p95 of 1 to 1000 times that"),
        (text(f"{ONE}, runs: 1s, count: [5, 1]"), "with the least first"),
        (text(f"{ONE}, runs: 1s, bundles: 2"), "is for the kind groups, not for tasks"),
        (text(f"{ONE}, kind: job"), "must be one of tasks, actors"),
        (text(f"{ONE}, runs: 1s, every: 0"), "every: must be above 0"),
        (text(f"{ONE}, runs: 1s, every: 1m, per_hour: 1"), "cannot go with `every`"),
        (text(f"{ONE}, runs: 1s, after_all: a"), "'a' is not an earlier entry"),
        (text(f"{ONE}, runs: 1s", f"{ONE}, runs: 1s"), "line 5: work[1].name"),
        (text(f"{ONE}, runs: 1s, every: 1ms, count: 0"), "the limit is 2,000,000"),
        (text("name: a, runs: 1s, resources: {GPU: 1.5}"), "only whole devices above 1"),
        (text("name: a, runs: 1s, resources: {memory: 4GB}"), "a quantity such as 16Gi"),
        (text("name: a, runs: 1s, resources: {CPU: -1}"), "resources.CPU: must be greater"),
        (text(f"{ONE}, runs: 1s", extra="start: soon"), "must be a date and time"),
        (
            text(f"{ONE}, runs: 1s", extra="provider: {node_types: {x: {bot: 1s}}}"),
            "line 5: provider.node_types.x.bot: unknown key (did you mean 'boot'?)",
        ),
    ],
    ids=lambda value: value[-30:],
)
def test_a_bad_workload_is_named_with_its_place_and_cause(content, message):
    with pytest.raises(InvalidInputError) as raised:
        parse_workload(content, "w.yaml")
    assert message in str(raised.value)
