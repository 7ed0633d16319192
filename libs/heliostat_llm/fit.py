"""Whether a cluster holds a Serve config: at its least, at its most, and during an upgrade.

It assumes that the user's code has no deployment or placement group besides those that the file
states, and that a node has only the labels that its type declares. A TPU `topology` takes as many
chips as the model has devices, on any hosts. The placements prove that there is room, but Ray makes
its own.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice, product
from typing import NamedTuple

from heliostat.model.demand import Bundle, Strategy
from heliostat.model.reason import counted
from heliostat.model.resources import IMPLICIT_PREFIX, UNIT, Shape, to_shape
from heliostat.model.spec import ClusterSpec
from heliostat_llm.blockers import Blocker, BlockerCode, BlockerSearch, limit_of
from heliostat_llm.bundles import slice_bundles
from heliostat_llm.cluster import Site, accelerator_names
from heliostat_llm.deployment import Application, Deployment, Replicas
from heliostat_llm.gpu_memory import check_gpu_memory
from heliostat_llm.growth import certain_nodes, judge
from heliostat_llm.placing import Need, ReplicaLayout, place, wanted_by
from heliostat_llm.scaling import at_capacity
from heliostat_llm.totals import Total, total_of
from heliostat_llm.upgrade import Upgrade

_MAX_GUESSES = 32
_ASSUMED = "assumed"
_NEW = " (new)"


class _Running(NamedTuple):
    """A deployment in one of the cases."""

    name: str
    deployment: Deployment
    copies: int
    """Of a replica, or of a gang."""


@dataclass(frozen=True, slots=True)
class Case:
    finding: BlockerSearch
    total: Total
    """What the replicas reserve, whether or not they fit."""
    conditions: tuple[str, ...]
    """What must also be true if it is to fit. Each reads on from "if"."""

    @property
    def fits(self) -> bool:
        return not self.finding.blockers

    @property
    def proven(self) -> bool:
        return self.fits and not self.conditions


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

    full = [each.at_full_capacity() for each in applications]
    at_least = _running(applications, lambda replicas, _: replicas.minimum)
    at_most = _running(full, lambda replicas, _: replicas.maximum)
    starting = _running(full, at_start, _NEW)
    least, most, fresh = _needs(at_least), _needs(at_most), _needs(starting)
    site = _with_guesses(site, most)
    maximum = judge(site, most)
    if upgrade.percent == 0:
        during = maximum
    elif upgrade.second_cluster:
        during = _two_clusters(site, maximum, fresh)
        if during.blockers and not maximum.blockers and any(each.groupings for each in most):
            tight = _two_clusters(site, judge(site, most, together=False), fresh)
            during = during if tight.blockers else tight
    elif not maximum.whole:
        during = maximum
    else:
        during = judge(site, most + fresh)
    in_one_cluster = most if upgrade.second_cluster else most + fresh
    cases = {
        "minimum": _case(applications, site, judge(site, least), at_least, least),
        "maximum": _case(applications, site, maximum, at_most, most),
        "upgrade": _case(applications, site, during, at_most + starting, in_one_cluster),
    }
    return Fit(
        site,
        cases["minimum"],
        cases["maximum"],
        cases["upgrade"],
        (*_assumptions(applications, site, most), upgrade.assumption),
        (*_spans(applications, cases), *_over_cap(site, upgrade, during)),
    )


def _case(
    applications: Sequence[Application],
    site: Site,
    found: BlockerSearch,
    running: Sequence[_Running],
    neighbours: Sequence[Need],
) -> Case:
    """`neighbours` are the needs that are in one cluster, and so could share a GPU."""
    used = dict.fromkeys(each.node_type for each in found.layout.hosts)
    blockers, conditions = check_gpu_memory((site.spec.node_types[x] for x in used), neighbours)
    naming = {each.name for each in _needs(running) if wanted_by([each])}
    for hosts in found.layout.hosts:
        if site.undeclared.get(hosts.node_type) == _ASSUMED and naming & dict(hosts.holds).keys():
            (accelerator,) = accelerator_names(site.spec.node_types[hosts.node_type])
            conditions.append(f"{hosts.node_type} has {accelerator}")
    names = {each.name for each in running}
    for name, model in _models(applications):
        if name not in names:
            continue
        if model.bundles is None:
            conditions.append(f"the TPU hosts form the topology of {name}")
        elif (room := _workers(model.bundles)) < model.devices and (room or model.gpu_type):
            message = (
                f"{name} has bundles for {counted(room, 'device')}, but its tensor and pipeline "
                f"parallelism need {model.devices}"
            )
            blockers.append(
                Blocker(BlockerCode.TOO_FEW_BUNDLES, message, name, needed=model.devices)
            )
    conditions += chain.from_iterable(each.conditions for each in applications)
    total = total_of(
        ((x.deployment, x.copies * (x.deployment.gang_size or 1)) for x in running),
        [each.name for each in applications if not each.need_known],
    )
    conditions += [f"there is room for {each}, whose need is unknown" for each in total.unknown]
    found = replace(found, blockers=(*blockers, *found.blockers))
    return Case(found, total, () if found.blockers else tuple(dict.fromkeys(conditions)))


def _workers(bundles: Sequence[Shape]) -> int:
    """How many of an engine's workers get a device. A fraction of one will do."""
    amounts = (units for shape in bundles for name, units in shape if name in ("GPU", "TPU"))
    return sum(math.ceil(units / UNIT) for units in amounts)


def _models(applications: Sequence[Application]) -> Iterator[tuple[str, Deployment]]:
    for model in chain.from_iterable(each.deployments for each in applications):
        yield _name(applications, *model.key), model


def _name(applications: Sequence[Application], application: str, deployment: str) -> str:
    return f"{application}/{deployment}" if len(applications) > 1 else deployment


def _running(
    applications: Sequence[Application],
    count: Callable[[Replicas, int | None], int],
    suffix: str = "",
) -> list[_Running]:
    """`count` gives the copies, from a deployment's replicas and its gang size."""
    return [
        _Running(_name(applications, *each.key) + suffix, each, copies)
        for application in applications
        for each in application.deployments + application.others
        if (copies := count(each.replicas, each.gang_size))
    ]


def _needs(running: Sequence[_Running]) -> list[Need]:
    return [_need(*each) for each in running]


def _need(name: str, deployment: Deployment, copies: int) -> Need:
    strategy = deployment.strategy
    if deployment.is_llm:
        shapes, strategy = (
            deployment.bundles or slice_bundles(deployment),
            strategy or Strategy.PACK,
        )
    else:
        shapes = deployment.bundles or ((),)
    if limit := deployment.max_replicas_per_node:
        # As Serve does it: every node has 1 of any such resource.
        shapes = (to_shape({**dict(shapes[0]), IMPLICIT_PREFIX + name: UNIT // limit}),)
    bundles = deployment.with_selectors(shapes)
    groupings = _groupings(deployment, bundles) if strategy is Strategy.PACK else ()
    bundles *= deployment.gang_size or 1
    return Need(name, copies, bundles, strategy, groupings, deployment.gpu_memory)


def _groupings(
    model: Deployment, bundles: tuple[Bundle, ...]
) -> tuple[tuple[tuple[Bundle, ...], ...], ...]:
    """A whole replica on a node, or failing that each stage of its pipeline."""
    size = model.tensor_parallel
    if len(bundles) < 2 or not model.gpus_per_replica:
        return ()
    ways: list[tuple[tuple[Bundle, ...], ...]] = [(bundles,)]
    if model.pipeline_parallel > 1:
        step = size if len(bundles) == model.devices else 1
        ways.append(tuple(bundles[at : at + step] for at in range(0, len(bundles), step)))
    return tuple(each * (model.gang_size or 1) for each in ways)


def _with_guesses(site: Site, needs: Sequence[Need]) -> Site:
    """Give types of unknown accelerator the benefit of the doubt, but only one name each."""
    wanted, unknown = sorted(wanted_by(needs)), site.of_unknown_kind()
    if not wanted or not unknown:
        return site
    choices = [[name for name in wanted if site.may_have(each, name)] or [""] for each in unknown]
    # Mixed guesses come early, since with many types the plain product would not reach them.
    rotated = (
        tuple(names[(index + turn) % len(names)] for index, names in enumerate(choices))
        for turn in range(len(wanted))
    )
    best: tuple[tuple[int, ...], Site] | None = None
    for guess in dict.fromkeys(chain([()], rotated, islice(product(*choices), _MAX_GUESSES))):
        tried = site
        for node_type, name in zip(unknown, guess, strict=False):
            tried = tried.with_accelerator(node_type.name, name, _ASSUMED) if name else tried
        have = {name for each in tried.spec.node_types.values() for name in accelerator_names(each)}
        if not (waiting := _left_out(certain_nodes(tried, needs), needs)):
            return tried
        score = len(set(wanted) - have), _left_out(tried.spec, needs), waiting
        best = (score, tried) if best is None or score < best[0] else best
    return best[1] if best else site


def _left_out(spec: ClusterSpec, needs: Sequence[Need]) -> int:
    return sum(need.copies for need, _ in place(spec, needs).unmet)


def _two_clusters(site: Site, old: BlockerSearch, fresh: Sequence[Need]) -> BlockerSearch:
    """The maximums hold for each cluster, but are all that the file says of what exists."""
    spec, used = site.spec, old.layout.workers
    spare = {
        name: replace(each, max_workers=max(each.max_workers - used[name], each.min_workers))
        for name, each in spec.node_types.items()
    }
    new = judge(replace(site, spec=replace(spec, node_types=spare)), fresh)
    if new.blockers:
        new = judge(site, fresh)
    both = ReplicaLayout((*old.layout.hosts, *new.layout.hosts), ())
    blockers = list(old.blockers)
    for name, hosts in both.workers.items():
        size, allowed = spec.node_types[name].hosts_per_replica, spec.node_types[name].max_workers
        if hosts > allowed:
            message = (
                f"the two clusters need {counted(hosts, 'node')} of {name} at once; Kubernetes "
                f"must have room for {hosts - allowed} more than the {allowed} that the group's "
                f"`{limit_of(site, name)}` stands for"
            )
            blockers.append(Blocker(BlockerCode.SECOND_CLUSTER, message, None, name, hosts // size))
    return BlockerSearch(both, tuple(blockers), old.whole and new.whole, old.split + new.split)


def _assumptions(
    applications: Sequence[Application], site: Site, needs: Sequence[Need]
) -> Iterator[str]:
    for name, basis in site.undeclared.items() if wanted_by(needs) else ():
        (accelerator,) = accelerator_names(site.spec.node_types[name])
        if basis == _ASSUMED:
            yield (
                f"the accelerator of {name} is unknown, since no resource, label or node selector "
                f"settles it; it is assumed to be {accelerator}. Say with --accelerator {name}=NAME"
            )
        else:
            yield f"{name} has {accelerator}, judging {basis}"
    for model in chain.from_iterable(each.deployments for each in applications):
        if model.bundles is None:
            yield (
                f"{model.deployment} reserves a TPU slice once it runs; it is counted as "
                f"{model.devices} chips on any hosts, and the topology is not checked"
            )
    for each in applications:
        if each.own:
            yield (
                f"the code of application {each.name} has no deployment or placement group "
                "besides those that the file states"
            )


def _spans(applications: Sequence[Application], cases: Mapping[str, Case]) -> Iterator[str]:
    for name, model in _models(applications):
        where = [key for key, case in cases.items() if {name, name + _NEW} & {*case.finding.split}]
        if where and model.tensor_parallel > 1:
            yield (
                f"{name} has tensor_parallel_size {model.tensor_parallel}, and was placed only by "
                f"letting a replica span nodes ({', '.join(where)}), so it would run over the "
                "network; STRICT_PACK keeps a replica on one node"
            )


def _over_cap(site: Site, upgrade: Upgrade, during: BlockerSearch) -> Iterator[str]:
    cap = site.spec.policy.max_price_per_hour
    price = during.layout.price_per_hour(site.spec, head=False)
    if upgrade.second_cluster and cap is not None and price > cap:
        yield (
            f"during an upgrade the workers of the two clusters cost {price:g} an hour, above "
            f"max_price_per_hour ({cap:g}), which holds for each cluster alone"
        )
