"""Whether a cluster holds a Serve config: at its least, at its most, and during an upgrade."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice, product

from heliostat.llm import accelerators
from heliostat.llm.applications import Application
from heliostat.llm.blockers import Blocker, Code, Finding, examine, limit_of
from heliostat.llm.bundles import slice_bundles
from heliostat.llm.cluster import Site, accelerators_of, device_of
from heliostat.llm.deployment import Replicas
from heliostat.llm.placing import Layout, Need, place
from heliostat.llm.scaling import at_capacity
from heliostat.llm.upgrade import Upgrade
from heliostat.model.demand import Strategy
from heliostat.model.reason import counted
from heliostat.model.resources import ACCELERATOR_PREFIX, UNIT

_MAX_GUESSES = 32
_ASSUMED = "assumed"

_Count = Callable[[Replicas, int | None], int]
"""Copies to place, from a deployment's replicas and its gang size."""


@dataclass(frozen=True, slots=True)
class Case:
    finding: Finding
    gpus: float
    """What the replicas reserve, whether or not they fit."""

    @property
    def fits(self) -> bool:
        return not self.finding.blockers


@dataclass(frozen=True, slots=True)
class Fit:
    site: Site
    """With the accelerators that had to be assumed."""
    minimum: Case
    maximum: Case
    upgrade: Case
    assumptions: tuple[str, ...]
    warnings: tuple[str, ...]


def check_fit(applications: Sequence[Application], site: Site, upgrade: Upgrade) -> Fit:
    def at_start(replicas: Replicas, gang_size: int | None) -> int:
        scaled = at_capacity(replicas, upgrade.percent, gang_size)
        # A model that sleeps has to wake before it can take any traffic.
        return min(max(scaled.at_start, 1), scaled.maximum)

    least = _needs(applications, lambda replicas, _: replicas.minimum)
    most = _needs(applications, lambda replicas, _: replicas.maximum)
    fresh = [n._replace(name=f"{n.name} (new)") for n in _needs(applications, at_start)]
    site = _with_guesses(site, most)
    maximum = examine(site, most)
    if upgrade.percent == 0:
        during = maximum
    elif upgrade.second_cluster:
        during = _two_clusters(site, maximum, fresh)
    elif not maximum.whole:
        during = maximum
    else:
        during = examine(site, most + fresh)
    return Fit(
        site,
        Case(examine(site, least), _gpus(least)),
        Case(maximum, _gpus(most)),
        Case(during, _gpus(most + fresh)),
        (*_assumptions(applications, site, most), upgrade.assumption),
        (*_wont_scale(site, maximum.layout, most), *_spans(applications, site, maximum.layout)),
    )


def _name(applications: Sequence[Application], application: str, deployment: str) -> str:
    return f"{application}/{deployment}" if len(applications) > 1 else deployment


def _needs(applications: Sequence[Application], count: _Count) -> list[Need]:
    needs = []
    for application in applications:
        for model in application.deployments:
            name = _name(applications, *model.key)
            bundles = (model.bundles or slice_bundles(model)) * (model.gang_size or 1)
            copies = count(model.replicas, model.gang_size)
            needs.append(Need(name, copies, bundles, model.strategy or Strategy.PACK))
        for other in application.companions:
            name = _name(applications, other.application, other.deployment)
            needs.append(Need(name, count(other.replicas, None), other.bundles, other.strategy))
    return [each for each in needs if each.copies]


def _gpus(needs: Sequence[Need]) -> float:
    return sum(n.copies * dict(shape).get("GPU", 0) for n in needs for shape in n.bundles) / UNIT


def _wanted(needs: Sequence[Need]) -> set[str]:
    names = {name for need in needs for shape in need.bundles for name, _ in shape}
    return {n.removeprefix(ACCELERATOR_PREFIX) for n in names if n.startswith(ACCELERATOR_PREFIX)}


def _with_guesses(site: Site, needs: Sequence[Need]) -> Site:
    """Give types of unknown accelerator the benefit of the doubt, but only one name each."""
    wanted, unknown = sorted(_wanted(needs)), site.of_unknown_kind()
    if not wanted or not unknown:
        return site
    choices = [
        [name for name in wanted if accelerators.is_tpu(name) == (device_of(each) == "TPU")] or [""]
        for each in unknown
    ]
    # Mixed guesses come early, since with many types the plain product would not reach them.
    rotated = (
        tuple(names[(index + turn) % len(names)] for index, names in enumerate(choices))
        for turn in range(len(wanted))
    )
    best: tuple[tuple[int, int], Site] | None = None
    for guess in dict.fromkeys(chain([()], rotated, islice(product(*choices), _MAX_GUESSES))):
        tried = site
        for node_type, name in zip(unknown, guess, strict=False):
            tried = tried.with_accelerator(node_type.name, name, _ASSUMED) if name else tried
        have = {name for each in tried.spec.node_types.values() for name in accelerators_of(each)}
        left = sum(need.copies for need, _ in place(tried.spec, needs).unmet)
        if not left:
            return tried
        score = len(set(wanted) - have), left
        best = (score, tried) if best is None or score < best[0] else best
    return best[1] if best else site


def _two_clusters(site: Site, old: Finding, fresh: Sequence[Need]) -> Finding:
    """The maximums hold for each cluster, but are all that the file says of what exists."""
    spec, used = site.spec, old.layout.workers
    spare = {
        name: replace(each, max_workers=max(each.max_workers - used[name], each.min_workers))
        for name, each in spec.node_types.items()
    }
    new = Finding(place(replace(spec, node_types=spare), fresh))
    if new.layout.unmet:
        new = examine(site, fresh)
    both = Layout((*old.layout.hosts, *new.layout.hosts), ())
    blockers = list(old.blockers)
    for name, hosts in both.workers.items():
        size, allowed = spec.node_types[name].hosts_per_replica, spec.node_types[name].max_workers
        if hosts > allowed:
            message = (
                f"the two clusters need {counted(hosts, 'node')} of {name} at once; Kubernetes "
                f"must have room for {hosts - allowed} more than the {allowed} that the group's "
                f"`{limit_of(site, name)}` stands for"
            )
            blockers.append(Blocker(Code.SECOND_CLUSTER, message, None, name, hosts // size))
    return Finding(both, tuple(blockers), old.whole and new.whole)


def _assumptions(
    applications: Sequence[Application], site: Site, needs: Sequence[Need]
) -> Iterator[str]:
    for name, basis in site.undeclared.items() if _wanted(needs) else ():
        (accelerator,) = accelerators_of(site.spec.node_types[name])
        if basis == _ASSUMED:
            yield (
                f"the accelerator of {name} is unknown, since no resource, label or node selector "
                f"names it; it is assumed to be {accelerator}"
            )
        else:
            yield f"{name} has {accelerator}, judging {basis}"
    for model in chain.from_iterable(each.deployments for each in applications):
        if model.bundles is None:
            yield (
                f"{model.deployment} reserves a TPU slice once it runs; it is counted as "
                f"{model.devices} chips on any hosts, and the topology is not checked"
            )


def _wont_scale(site: Site, layout: Layout, needs: Sequence[Need]) -> Iterator[str]:
    """Room on paper is of no use if nothing would ask for the nodes."""
    for name, hosts in layout.workers.items():
        node_type = site.spec.node_types[name]
        if hosts <= node_type.min_workers or site.unscaled.get(name):
            continue
        if name in site.unscaled:
            yield (
                f"{name} must grow from {node_type.min_workers} to {counted(hosts, 'node')}, but "
                "enableInTreeAutoscaling is not true; set it, or raise replicas"
            )
        for accelerator in _wanted(needs).intersection(accelerators_of(node_type)):
            if name in site.undeclared:
                yield (
                    f"no autoscaler will add nodes of {name} for a model that asks for "
                    f"{accelerator} until its resources declare {ACCELERATOR_PREFIX}{accelerator}"
                )


def _spans(applications: Sequence[Application], site: Site, layout: Layout) -> Iterator[str]:
    for model in chain.from_iterable(each.deployments for each in applications):
        name = _name(applications, *model.key)
        for node_type in dict.fromkeys(h.node_type for h in layout.hosts if name in dict(h.holds)):
            gpus = site.spec.node_types[node_type].resources.get("GPU", 0) // UNIT
            if 0 < gpus < min(model.tensor_parallel, model.gpus_per_replica or 0):
                yield (
                    f"{name} has tensor_parallel_size {model.tensor_parallel}, but {node_type} has "
                    f"{counted(gpus, 'GPU')}, so it would run over the network; STRICT_PACK keeps "
                    "a replica on one node"
                )
