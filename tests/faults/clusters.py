"""Configs and work for a seed.

Each host has two units of one resource, and work takes one or both. So how many hosts some work
needs is a matter of counting, and the invariants need no planner of their own.
"""

from dataclasses import replace

from heliostat.model.demand import Strategy
from heliostat.model.spec import Spare
from heliostat.providers import KUBERAY_PROVIDER
from heliostat_sim.ray.jobs import JobKind, Work
from heliostat_sim.ray.scheduler import HANDOVER_S
from tests.support.values import bundle, node_type, on_provider, spec_of, tasks

UNITS = 2
RESOURCE = {"cheap": "CPU", "dear": "CPU", "slice": "TPU"}
HOSTS = {"cheap": 1, "dear": 1, "slice": 2}
POOLS = ("CPU", "TPU")
# The defaults shrunk, so that a run of a minute passes each of them.
TIMERS = {
    "start_timeout_s": 30,
    "node_grace_s": 6,
    "capacity_deadline_s": 8,
    "provisioning_deadline_s": 14,
    "capacity_retry_s": 6,
    "not_ready_grace_s": 4,
}

_PRICES = {"cheap": 1.0, "dear": 2.0, "slice": 3.0}


def draw_spec(random):
    names = ["cheap", *(name for name in ("dear", "slice") if random.random() < 0.55)]
    spec = spec_of(
        *(draw_type(random, name) for name in names),
        idle_timeout_s=random.choice((2, 4, 6)),
        **TIMERS,
    )
    if random.random() < 0.5:
        spec = on_provider(spec, KUBERAY_PROVIDER)
    return with_new_policy(random, with_new_maximum(random, spec))


def draw_type(random, name):
    size = HOSTS[name]
    most = random.choice((1, 2, 4, 6)) if size == 1 else random.randint(1, 3)
    least = random.choice((0, 0, 0, 0, 1))
    resources = {RESOURCE[name]: UNITS}
    return node_type(
        name,
        resources,
        most * size,
        _PRICES[name],
        min_workers=least * size,
        hosts_per_replica=size,
    )


def with_type(spec, kind):
    """A config whose minimums do not fit under its maximum would be refused."""
    types = {**spec.node_types, kind.name: kind}
    return replace(spec, node_types=types, max_workers=max(spec.max_workers, _least(types)))


def with_new_maximum(random, spec):
    most = random.choice((2, 3, 4, 5, 20, 20))
    return replace(spec, max_workers=max(most, _least(spec.node_types)))


def with_new_policy(random, spec):
    policy = replace(
        spec.policy,
        unneeded_launch_grace_s=random.choice((0, 1, 4)),
        max_concurrent_drains=random.choice((None, None, 1)),
        max_removals_per_minute=random.choice((*[None] * 12, 3)),
        gang_deadline_s=random.choice((None, 12)),
        over_maximum_deadline_s=random.choice((None, None, 2)),
        replace_preempted=random.random() < 0.8,
        spare=(Spare(tasks(1, {"CPU": UNITS})),) if random.random() < 0.15 else (),
    )
    return replace(spec, policy=policy)


def draw_work(random, spec):
    """Some jobs that arrive together."""
    resource = "TPU" if "slice" in spec.node_types and random.random() < 0.4 else "CPU"
    duration_s = random.choice((1, 3, 6, 14))
    if random.random() < 0.2:
        bundles = (bundle({resource: UNITS}),) * random.randint(2, 3)
        strategy = random.choice((Strategy.PACK, Strategy.STRICT_SPREAD))
        return [Work(bundles, duration_s, JobKind.GROUP, strategy)]
    shape = bundle({resource: random.choice((1, UNITS, UNITS))})
    # Only the longest would live to see their successors start.
    actor = JobKind.REPLICA if duration_s > HANDOVER_S else JobKind.ACTOR
    kind, objects_s = random.choice(
        ((JobKind.TASK, 0), (JobKind.TASK, 0), (JobKind.TASK, 6), (actor, 0))
    )
    return [Work((shape,), duration_s, kind, objects_s=objects_s)] * random.randint(1, 3)


def worker_types(spec):
    return {name: kind for name, kind in spec.node_types.items() if name in RESOURCE}


def describe(spec):
    limits = ", ".join(
        f"{name} {kind.min_workers}..{kind.max_workers}"
        for name, kind in worker_types(spec).items()
    )
    return f"{spec.provider_type}: {limits}, at most {spec.max_workers}"


def _least(types):
    return sum(each.min_workers for each in types.values())
