"""Work on nodes that are far larger than it needs, or have accelerators that it does not use."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from heliostat.cost.accounts import Activity
from heliostat.cost.resource_prices import split_price
from heliostat.model.cluster_view import ClusterNode
from heliostat.model.prices import accelerators_of, is_spot
from heliostat.model.reason import counted
from heliostat.model.resources import DEVICE_RESOURCES, UNIT, Resources, size_of
from heliostat.model.spec import NodeType
from heliostat.planner.disruption.cheaper_layout import LEAST_SAVING
from heliostat.planner.disruption.free_room import FreeRoom
from heliostat.planner.explain.holders import describe_held
from heliostat.planner.supply.node_fit import fit_by_size
from heliostat.planner.supply.node_types import GROUP_LABEL
from heliostat.planner.supply.substitutes import substitutes
from heliostat.ray_versions import LABEL_SELECTORS_SINCE, is_at_least
from heliostat.savings import steps
from heliostat.savings.bill import Bill
from heliostat.savings.inputs import SavingsInputs
from heliostat.savings.movable_work import (
    Movable,
    as_needed,
    describe_use,
    is_usually_unused,
    is_worth_a_restart,
    movable_work,
    pieces,
)
from heliostat.savings.saving import Kind, Saving, Step, nodes_in_words, types_in_words

# A new node type is more trouble than one that the config has, and its price is only an estimate.
LEAST_SAVING_OF_A_NEW_TYPE = 0.6
MAX_TYPES_TRIED = 5


def cheaper_node_type(inputs: SavingsInputs, bill: Bill) -> Iterator[Saving]:
    """The config has a type that would do."""
    prices, present = inputs.view.prices, Counter(x.node_type for x in inputs.nodes.values())
    alike: defaultdict[tuple[str, bool], list[Movable]] = defaultdict(list)
    for each in movable_work(inputs, bill):
        alike[each.node.node_type, each.uses_accelerators].append(each)
    chosen = []
    for _, work in sorted(alike.items(), key=lambda pair: pair[0]):
        options = []
        for new in cheaper_types(inputs, work[0])[:MAX_TYPES_TRIED]:
            nodes, hosts = _moved(inputs, work, new, new.max_workers - present[new.name])
            saved = sum(map(inputs.price, nodes)) - hosts * prices.per_host[new.name]
            options += [(saved, nodes, new)] if saved > 0 else []
        if options:
            _, nodes, new = max(options, key=lambda each: each[0])
            ids = {each.id for each in nodes}
            chosen.append(([each for each in work if each.node.id in ids], new))
    going = bill.would_go([each.node for work, _ in chosen for each in work])
    for work, new in chosen:
        work = [each for each in work if going.get(each.node.id) == [each.node]]
        nodes, hosts = _moved(inputs, work, new, new.max_workers - present[new.name])
        old_price, new_price = sum(map(inputs.price, nodes)), hosts * prices.per_host[new.name]
        is_cheaper = nodes and new_price <= (1 - LEAST_SAVING) * old_price
        is_worth_it = is_cheaper and is_worth_a_restart(inputs, old_price - new_price)
        if is_worth_it and is_usually_unused(inputs, nodes):
            present[new.name] += hosts
            money = bill.claim(nodes, new_price)
            yield Saving(
                Kind.NODE_SHAPE,
                f"The work on {nodes_in_words(nodes)} would fit on "
                f"{'one node' if hosts == 1 else counted(hosts, 'node')} of the cheaper "
                + types_in_words([new.name]),
                money._replace(estimated=money.estimated or inputs.spec.is_estimated(new.name)),
                describe_use(inputs, nodes),
                (_start_again(inputs, new.name), *steps.let_nodes_go(inputs, nodes)),
            )


def smaller_node_type(inputs: SavingsInputs, bill: Bill) -> Iterator[Saving]:
    """All the work of a type would fit on a size that the config does not have."""
    by_type, shapes = defaultdict(list), []
    for each in movable_work(inputs, bill):
        by_type[each.node.node_type].append(each)
    busy = Counter(each.node_type for each in inputs.busy_workers)
    for name, work in sorted(by_type.items()):
        # Other accelerators come only in a few fixed sizes.
        is_divisible = DEVICE_RESOURCES.intersection(work[0].node.total) <= {"GPU"}
        if len(work) == busy[name] and is_divisible and not inputs.spec.traits.removes_by_count:
            size, whole = _size_for(work), work[0].node.total
            share = split_price(inputs.spec, inputs.view.prices, name, whole).share_of(size)
            is_smaller = share <= 1 - LEAST_SAVING_OF_A_NEW_TYPE and _is_usual(inputs, name, share)
            if is_smaller and not _is_offered(inputs, name, size):
                shapes.append((name, work, size, share))
    going = bill.would_go([each.node for _, work, _, _ in shapes for each in work])
    for name, work, size, share in shapes:
        nodes = [each.node for each in work if going.get(each.node.id) == [each.node]]
        price = sum(map(inputs.price, nodes))
        if nodes and is_worth_a_restart(inputs, (1 - share) * price):
            yield Saving(
                Kind.NODE_SHAPE,
                f"The work on {nodes_in_words(nodes)} would fit on a smaller shape, with "
                + describe_held(size),
                bill.claim(nodes, share * price)._replace(estimated=True),
                (*describe_use(inputs, nodes), f"that shape is about {share:.0%} of the price"),
                (
                    steps.add_node_type(
                        inputs.spec, name, size, _most_nodes(inputs, work[0], size)
                    ),
                    _start_again(inputs, f"{name}-small"),
                    *steps.let_nodes_go(inputs, nodes),
                ),
            )


def cheaper_types(inputs: SavingsInputs, work: Movable) -> list[NodeType]:
    """Those that can be had, and are no worse for the work than its own, other than in size."""
    spec = inputs.spec
    old = as_needed(spec.node_types[work.node.node_type], work.uses_accelerators)
    return [
        new
        for new in substitutes(spec, inputs.view.prices, old, ())
        if new.name not in inputs.view.fleet.backoffs and (is_spot(old) or not is_spot(new))
        if not work.uses_accelerators or accelerators_of(old).models == accelerators_of(new).models
    ]


def _moved(
    inputs: SavingsInputs, work: Sequence[Movable], new: NodeType, most: int
) -> tuple[list[ClusterNode], int]:
    """The nodes whose work costs less on the new type, and how many new nodes it takes."""
    price, cheaper = inputs.view.prices.per_host[new.name], []
    for each in work:
        share = max(units / (new.resources.get(name) or 1e-9) for name, units in each.used)
        if share * price <= (1 - LEAST_SAVING) * inputs.price(each.node):
            cheaper.append((each.node, pieces(inputs, each)))
    count = min(most, sum(len(bundles) for _, bundles in cheaper))
    room = FreeRoom((f"new/{n}", new.resources, {}) for n in range(count))
    return [node for node, bundles in cheaper if room.take(node.id, bundles)], len(room.taking)


def _size_for(work: Sequence[Movable]) -> dict[str, int]:
    """A half, a quarter and so on of the node, as clouds sell them.

    Work often uses more CPUs and memory than it reserves, so it keeps as many for each accelerator
    as it has now.
    """
    whole = dict(size_of(work[0].node.total))
    most: Counter[str] = Counter()
    for each in work:
        most |= Counter(dict(each.used))
    devices = DEVICE_RESOURCES.intersection(whole)
    most.update({name: -most[name] % UNIT for name in devices})
    sized = [name for name in whole if name in (*devices, "CPU", "memory")]
    share = max((most[name] / whole[name] for name in sized), default=0) or 1
    part = 2.0 ** math.ceil(math.log2(share))
    size = {name: math.ceil(whole[name] * part / UNIT) * UNIT for name in sized}
    size |= {name: most[name] for name in devices}
    size |= {name: whole[name] for name in most if name not in sized}
    return {name: units for name, units in size.items() if units}


def _is_usual(inputs: SavingsInputs, name: str, share: float) -> bool:
    """Whether the type's busy nodes have on record at least half as much unused room as now."""
    ledger = inputs.ledger
    unused = ledger.mean(ledger.nodes(name, lambda each: each is Activity.IDLE_UNUSED))
    held = ledger.mean(ledger.nodes(name, lambda each: each is Activity.BUSY))
    return unused >= (1 - share) / 2 * (unused + held)


def _most_nodes(inputs: SavingsInputs, work: Movable, size: Resources) -> int:
    """So many of the smaller nodes hold as much of this work as the type can now."""
    each = min(work.node.total[name] // units for name, units in size.items())
    most = inputs.spec.node_types[work.node.node_type].max_workers
    return min(max(each, 1) * most, inputs.spec.max_workers)


def _is_offered(inputs: SavingsInputs, name: str, size: Resources) -> bool:
    """The config has a smaller type already, and something else speaks against that one."""
    types, shape = inputs.spec.node_types, size_of({**size, "memory": 0})
    cheaper = substitutes(inputs.spec, inputs.view.prices, as_needed(types[name], False), ())
    return any(fit_by_size(shape, each.resources) for each in cheaper)


def _start_again(inputs: SavingsInputs, name: str) -> Step:
    if is_at_least(inputs.ray_version, LABEL_SELECTORS_SINCE):
        text = "When it suits you, start this work again with this option of `ray.remote`:"
        return Step(text, config=steps.label_selector(GROUP_LABEL, name))
    return Step(
        "When it suits you, stop this work, wait until its nodes have gone, and start it again. "
        "Heliostat then launches the cheapest type that it fits on."
    )
