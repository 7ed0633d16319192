"""Which running work could as well be started on another node, and on which node types.

A node's work stays where it is if a driver, a task or an actor that reserves nothing runs there, if
the work asks for that node or has `max_replicas_per_node`, if a placement group is also on other
nodes, or if more than half of the object store is in use.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from heliostat.cost.accounts import Activity
from heliostat.cost.resource_prices import split_price
from heliostat.model.cluster_view import ClusterNode
from heliostat.model.demand import GROUP_LABEL_PREFIX, Bundle, Selector
from heliostat.model.holders import Holder, HolderKind
from heliostat.model.resources import (
    ACCELERATOR_LABEL,
    DEVICE_RESOURCES,
    IMPLICIT_PREFIX,
    OBJECT_STORE,
    UNIT,
    Shape,
    belongs_to_group,
    size_of,
    to_shape,
    total,
)
from heliostat.model.spec import NodeType
from heliostat.planner.disruption.free_room import largest_first
from heliostat.planner.explain.holders import describe_held, describe_holder, elapsed
from heliostat.savings.bill import Bill
from heliostat.savings.inputs import SavingsInputs
from heliostat.savings.saving import first_few

# Restarting work is a nuisance, so it is advised only to save this share of what the nodes cost.
LEAST_SHARE_OF_BILL = 0.02
_GROUP_ID_DIGITS = 36
_MAX_PIECES = 64
_ONLY_RESERVATIONS = "work can use more memory than it reserves, so check that before you move it"
_WORK_UNKNOWN = (
    "Heliostat cannot see what this work is; leave it if it is a task, which ends by itself, or "
    "includes a driver or an actor that reserves nothing"
)


class Movable(NamedTuple):
    node: ClusterNode
    used: Shape

    @property
    def uses_accelerators(self) -> bool:
        return any(name in DEVICE_RESOURCES for name, _ in self.used)


def movable_work(inputs: SavingsInputs, bill: Bill) -> list[Movable]:
    """The nodes whose use has lasted, and whose work is not tied to them as far as Ray shows."""
    # Pending work is about to change how the nodes of these types are used.
    changing = {each.node_type for each in inputs.plan.placements}
    groups = {each.id: _placement_groups(each) for each in inputs.nodes.values()}
    spans = Counter(group for each in groups.values() for group in each)
    found = []
    for node in bill.unclaimed(inputs.busy_workers):
        if node.node_type in changing or not inputs.has_lasted(node):
            continue
        if node.instance is None or node.instance.replica_id or not node.instance.is_settled:
            continue
        # Ray does not say whether a placement group on several nodes is spread on purpose.
        is_tied = any(spans[each] > 1 for each in groups[node.id])
        is_tied |= _asks_for_its_node(node) or _is_mostly_objects(node)
        is_tied |= any(map(_should_stay, inputs.holders_of(node)))
        # Work that reserves nothing could be of any size.
        if not is_tied and node.node_type in inputs.spec.node_types and (used := node.used):
            found.append(Movable(node, used))
    return found


def _asks_for_its_node(node: ClusterNode) -> bool:
    """Serve's `max_replicas_per_node` is an implicit resource, which shows only in what is free."""
    free = node.node.available if node.node else {}
    sizes = {name: UNIT for name in free if name.startswith(IMPLICIT_PREFIX)} | dict(node.total)
    return any(k.startswith("node:") and free.get(k, 0) < n for k, n in sizes.items())


def _is_mostly_objects(node: ClusterNode) -> bool:
    """The node would stay for them, and another node may have no room for them."""
    return 2 * node.free.get(OBJECT_STORE, 0) < node.total.get(OBJECT_STORE, 0)


def _should_stay(holder: Holder) -> bool:
    """A task ends by itself, and starting it again would lose what it has done."""
    if holder.kind is HolderKind.DRIVER:
        return True
    is_of_any_size = not (holder.resources or holder.placement_group_id)
    return not holder.internal and (holder.kind is HolderKind.TASK or is_of_any_size)


def pieces(inputs: SavingsInputs, work: Movable, selector: Selector = ()) -> tuple[Bundle, ...]:
    """A bundle for each holder if those account for all that is used, and else one for it all."""
    holders = [x for x in inputs.holders_of(work.node) if x.resources and not x.placement_group_id]
    shapes = [work.used]
    if sum(each.count for each in holders) <= _MAX_PIECES:
        parts = [
            {name: units // each.count for name, units in size_of(each.resources)}
            for each in holders
            for _ in range(each.count)
        ]
        shapes = list(map(to_shape, parts)) if to_shape(total(parts)) == work.used else shapes
    return largest_first((Bundle(each, (selector,)) for each in shapes), work.node)


def as_needed(node_type: NodeType, uses_accelerators: bool) -> NodeType:
    """With only the labels that its work may have asked for: those that the config gives it."""
    labels = {k: x for k, x in node_type.labels.items() if k not in node_type.learnt_labels}
    labels.pop(ACCELERATOR_LABEL, None)
    if uses_accelerators and (model := node_type.labels.get(ACCELERATOR_LABEL)):
        labels[ACCELERATOR_LABEL] = model
    return replace(node_type, labels=labels)


def is_worth_a_restart(inputs: SavingsInputs, per_hour: float) -> bool:
    paid = sum(inputs.price(each) for each in inputs.nodes.values() if not each.is_head)
    return per_hour >= LEAST_SHARE_OF_BILL * paid


def is_usually_unused(inputs: SavingsInputs, nodes: Sequence[ClusterNode]) -> bool:
    """Whether their type, while it has work, has on record half the room that these leave unused.

    If not, this is the end of a job that filled its nodes, such as the last trial of a search.
    """
    ledger, name = inputs.ledger, nodes[0].node_type
    unused = ledger.nodes(name, lambda each: each is Activity.IDLE_UNUSED)
    working = ledger.nodes(name, lambda each: each in (Activity.BUSY, Activity.IDLE_UNUSED))
    split = split_price(inputs.spec, inputs.view.prices, name, nodes[0].total)
    now = sum(1 - split.share_of(dict(each.used)) for each in nodes)
    return ledger.mean(unused) >= now / 2 * ledger.mean([min(each, 1) for each in working])


def describe_use(inputs: SavingsInputs, nodes: Sequence[ClusterNode]) -> tuple[str, ...]:
    def lines() -> Iterable[str]:
        for node in nodes:
            line = f"{node.id}: work reserves {describe_held(dict(node.used), node.total)}"
            if inputs.lasting_use is not None:
                line += f", unchanged for {elapsed(inputs.lasted_s(node))}"
            if holders := [each for each in inputs.holders_of(node) if each.resources]:
                first = describe_holder(holders[0], inputs.now_s).rpartition("; ")[0]
                line += f" ({first}{', and others' if holders[1:] else ''})"
            yield line

    unknown = () if all(map(inputs.holders_of, nodes)) else (_WORK_UNKNOWN,)
    return *first_few(lines(), len(nodes)), *unknown, _ONLY_RESERVATIONS


def _placement_groups(node: ClusterNode) -> set[str]:
    ids = {name[-_GROUP_ID_DIGITS:] for name in node.total if belongs_to_group(name)}
    marks = (key for key in node.labels if key.startswith(GROUP_LABEL_PREFIX))
    return ids | {key.removeprefix(GROUP_LABEL_PREFIX) for key in marks}
