"""Faults that strike at a time, not at a call. Each returns what ends it, or None if it is moot."""

from dataclasses import replace

from heliostat.model.provider import Phase, WaitReason
from heliostat_sim.cloud.supply import Supply
from heliostat_sim.random_streams import Span
from tests.faults import clusters
from tests.faults.service_faults import SERVICE_FAULTS
from tests.support.values import fixed

FAULTS = dict(SERVICE_FAULTS)


def fault(name):
    return lambda function: FAULTS.setdefault(name, function)


def _over():
    """It is over as soon as it has happened."""


def _some_type(world):
    return world.random.choice(["cheap", *clusters.worker_types(world.simulation.spec)])


def _some_worker(world, joined=True):
    workers = [
        each
        for each in world.cloud.model.machines.values()
        if not each.is_head and each.phase in (Phase.UP, Phase.PENDING)
        if each.join_s is not None or not joined
    ]
    return world.random.choice(workers) if workers else None


def _supply(world, name=None, **changes):
    name, model = name or _some_type(world), world.cloud.model
    world.trace.say(" ", name, changes)
    model.set_supply(name, **changes)
    return lambda: model.set_supply(name, **{key: getattr(Supply(), key) for key in changes})


def _outage(part):
    def end():
        part.outages -= 1

    part.outages += 1
    return end


@fault("the provider is down")
def _(world):
    return _outage(world.cloud)


@fault("the GCS is down")
def _(world):
    return _outage(world.gcs)


@fault("no capacity")
def _(world):
    return _supply(world, capacity=world.random.randint(0, 1))


@fault("launches are refused")
def _(world):
    if not world.cloud.has_operator:
        return _supply(world, capacity=world.random.randint(0, 1), refuses=True)
    name = _some_type(world)
    world.cloud.over_quota.add(name)
    restore = _supply(world, name, never_creates=True)
    return lambda: (world.cloud.over_quota.discard(name), restore())


@fault("machines do not boot")
def _(world):
    causes = [
        each for each in WaitReason if each not in (WaitReason.NOT_CREATED, WaitReason.NOT_READY)
    ]
    return _supply(world, hold=world.random.choice(causes))


@fault("nodes join at about the start timeout")
def _(world):
    name, model = _some_type(world), world.cloud.model
    timeout_s, usual = clusters.TIMERS["start_timeout_s"], model.supply(name).boot
    _supply(world, name, boot=Span(timeout_s - 1, timeout_s + 2))
    return lambda: model.set_supply(name, boot=usual)


@fault("a type crashes")
def _(world):
    return _supply(world, crashes=True)


@fault("a type is undersized")
def _(world):
    name = _some_type(world)
    world.undersized.add(name)
    return _supply(world, name, resources=fixed({clusters.RESOURCE[name]: 1}))


@fault("deletions fail")
def _(world):
    return _supply(world, fails_deletions=True)


@fault("the operator is slow")
def _(world):
    cloud, usual_s = world.cloud, type(world.cloud).lag_s
    cloud.lag_s = world.random.uniform(2, 15)
    restore = _supply(world, never_creates=True) if world.random.random() < 0.5 else _over
    return lambda: (setattr(cloud, "lag_s", usual_s), restore())


def _strike(world, action, *arguments, joined=True):
    if machine := _some_worker(world, joined):
        world.trace.say(" ", machine.id)
        world.struck.add(machine.replica_id or machine.id)
        action(machine.id, *arguments)
    return machine and _over


@fault("a pre-emption")
def _(world):
    return _strike(world, world.cloud.model.preempt, world.random.choice((0, 4, 12)))


@fault("a machine is lost")
def _(world):
    return _strike(world, world.cloud.model.lose, joined=False)


@fault("a node crashes")
def _(world):
    return _strike(world, world.cloud.model.crash)


@fault("Ray restarts on a worker")
def _(world):
    return _strike(world, world.cloud.model.restart_ray)


@fault("a node is not ready")
def _(world):
    model = world.cloud.model
    if machine := _some_worker(world):
        world.trace.say(" ", machine.id)
        model.hold(machine.id, WaitReason.NOT_READY, "its probe fails")
    return machine and (lambda: machine.id in model.machines and model.hold(machine.id, None))


@fault("the head restarts")
def _(world):
    ray, random = world.simulation.ray, world.random

    def reconnect(name):
        if name in ray.nodes and ray.nodes[name].hidden:
            ray.set_listed(name, True)

    world.gcs.restart(keeps_keys=random.random() < 0.5)
    world.cloud.model.restart_ray("head")
    workers = [name for name in ray.nodes if name != "head"]
    for name in workers:
        ray.set_listed(name, False)
        world.simulation.timeline.after(random.uniform(0, 18), reconnect, name)
    return lambda: list(map(reconnect, workers))


@fault("a job is cancelled")
def _(world):
    ray = world.simulation.ray
    waiting = [job for job in ray.jobs if job.is_waiting]
    ray.end(*waiting)
    return _over if waiting else None


@fault("someone resets a target")
def _(world):
    world.cloud.model.set_target(_some_type(world), 0)
    return _over


@fault("config: a type's limits change")
def _(world):
    spec = world.simulation.spec
    if name := world.random.choice([*clusters.worker_types(spec)] or [None]):
        world.configure(clusters.with_type(spec, clusters.draw_type(world.random, name)))
    return name and _over


@fault("config: the cluster's maximum changes")
def _(world):
    world.configure(clusters.with_new_maximum(world.random, world.simulation.spec))
    return _over


@fault("config: the policy changes")
def _(world):
    world.configure(clusters.with_new_policy(world.random, world.simulation.spec))
    return _over


@fault("config: a type is added")
def _(world):
    spec = world.simulation.spec
    absent = [name for name in clusters.HOSTS if name not in spec.node_types]
    if absent:
        kind = clusters.draw_type(world.random, world.random.choice(absent))
        world.configure(clusters.with_type(spec, kind))
    return _over if absent else None


@fault("config: a type is removed")
def _(world):
    spec = world.simulation.spec
    types = dict(spec.node_types)
    if (kind := types.pop(_some_type(world), None)) is None:
        return None
    world.configure(replace(spec, node_types=types))
    # The pods of a group that KubeRay no longer has are left alone by design, so it comes back.
    if world.cloud.has_operator or world.random.random() < 0.5:
        return lambda: world.configure(clusters.with_type(world.simulation.spec, kind))
    return _over
