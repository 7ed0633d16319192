"""Work that is spread thinly, and would fit in the free room of the other busy nodes.

Consolidation moves what can be moved safely. This is about the rest, such as plain actors, which
only their owner can start again elsewhere.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, reduce
from itertools import islice

from heliostat.model.cluster_view import ClusterNode
from heliostat.model.demand import LabelRule, Selector
from heliostat.model.prices import accelerators_of, is_plain, is_spot
from heliostat.model.reason import counted
from heliostat.model.resources import DEVICE_RESOURCES, UNIT, Resources, smallest
from heliostat.planner.disruption.free_room import FreeRoom, emptiest_first, less
from heliostat.planner.supply.node_fit import fit_by_size
from heliostat.planner.supply.node_types import GROUP_LABEL
from heliostat.ray_versions import SERVE_COMPACTS_SINCE, is_at_least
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
from heliostat.savings.node_shape import cheaper_types
from heliostat.savings.saving import Kind, Saving, Step, listed, nodes_in_words

MAX_TARGETS = 10
_ZONE_LABEL = "ray.io/availability-zone"
_RESTART_ENDS_ALL = Step(
    "Choose a quiet time for this. Starting the head again ends every job and actor, unless the "
    "cluster has GCS fault tolerance."
)


def fewer_nodes(inputs: SavingsInputs, bill: Bill) -> Iterator[Saving]:
    places = _moves(inputs, bill)
    going = bill.would_go([inputs.nodes[key] for key in places])
    by_type = defaultdict(list)
    for key in going:
        by_type[inputs.nodes[key].node_type].append(inputs.nodes[key])
    for _, emptied in sorted(by_type.items()):
        emptied.sort(key=lambda each: each.id)
        gone = [each for node in emptied for each in going[node.id]]
        taking = [inputs.nodes[key] for key in sorted({x for n in emptied for x in places[n.id]})]
        saved = sum(map(inputs.price, gone))
        if is_worth_a_restart(inputs, saved) and is_usually_unused(inputs, emptied):
            bill.keep(taking)
            yield Saving(
                Kind.FEWER_NODES,
                f"The work on {nodes_in_words([*emptied, *taking])} would fit on "
                + ("one node" if len(taking) == 1 else counted(len(taking), "node"))
                + _fewer_zones(emptied, taking),
                bill.claim(gone),
                describe_use(inputs, [*emptied, *taking]),
                (*_steps(inputs, emptied, places), *steps.let_nodes_go(inputs, gone)),
            )


def _fewer_zones(emptied: Sequence[ClusterNode], taking: Sequence[ClusterNode]) -> str:
    """Ray does not say whether work is spread over zones on purpose."""
    left, kept = (
        {x.labels.get(_ZONE_LABEL, "") for x in some} - {""} for some in (emptied, taking)
    )
    return f" (if it need not be in {len(left | kept)} zones)" if kept and left - kept else ""


def _moves(inputs: SavingsInputs, bill: Bill) -> dict[str, list[str]]:
    """For each node that can be emptied, the nodes that its work goes to."""
    spec = inputs.spec

    @cache
    def allowed(name: str, uses_accelerators: bool) -> Selector:
        """Ray does not say what running work asked for, so it moves only to a similar type."""
        old = as_needed(spec.node_types[name], uses_accelerators)
        names = (
            new.name
            for new in spec.node_types.values()
            if old.labels.items() <= new.labels.items() and (is_spot(old) or not is_spot(new))
            if not uses_accelerators or accelerators_of(old).models == accelerators_of(new).models
            if is_plain(new) or not is_plain(old)
        )
        return (LabelRule(GROUP_LABEL, tuple(names)),)

    def order(node: ClusterNode) -> tuple[float, float, str]:
        return -inputs.price(node), *emptiest_first(node)

    movable = sorted(movable_work(inputs, bill), key=lambda each: order(each.node))
    # Work should not gather on a node whose accelerators nobody uses, if that node could go too.
    unused = [x for x in movable if not x.uses_accelerators]
    unused = [x for x in unused if not DEVICE_RESOURCES.isdisjoint(x.node.total)]
    samples = {each.node.node_type: each for each in unused}
    plain = {k: list(filter(is_plain, cheaper_types(inputs, x))) for k, x in samples.items()}
    wasteful = {
        each.node.id
        for each in unused
        if any(fit_by_size(each.used, new.resources) for new in plain[each.node.node_type])
    }
    awaited = {each.instance_id for each in inputs.plan.placements}
    others = [
        each
        for each in bill.unclaimed(inputs.busy_workers if movable else ())
        if each.id not in awaited and each.id not in wasteful and inputs.has_lasted(each)
        if each.node and not each.node.holds_only_objects
    ]
    others.sort(key=order, reverse=True)
    room = FreeRoom((x.id, _free_on(inputs, x), {GROUP_LABEL: x.node_type}) for x in others)
    found = {}
    for work in movable:
        bundles = pieces(inputs, work, allowed(work.node.node_type, work.uses_accelerators))
        if places := room.take(work.node.id, bundles):
            found[work.node.id] = places
    return found


def _free_on(inputs: SavingsInputs, node: ClusterNode) -> Resources:
    """Ray adds up what is left of each GPU. The holders show how much of that one actor can get."""
    if not any(node.free.get(name, 0) % UNIT for name in DEVICE_RESOURCES):
        return node.free
    return smallest(node.free, reduce(less, pieces(inputs, Movable(node, node.used)), node.total))


def _steps(
    inputs: SavingsInputs, emptied: Sequence[ClusterNode], places: Mapping[str, Sequence[str]]
) -> Iterator[Step]:
    serving = {x.id for x in emptied if any(each.app for each in inputs.holders_of(x))}
    if serving:
        yield _RESTART_ENDS_ALL
        yield _serve_compaction(inputs)
    if rest := [each for each in emptied if each.id not in serving]:
        lines = ["from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy"]
        sources = defaultdict(list)
        for node in rest:
            for key in dict.fromkeys(places[node.id]):
                sources[key].append(ascii(node.id))
        for key, names in islice(sources.items(), MAX_TARGETS):
            target = inputs.nodes[key].node
            assert target is not None
            lines.append(f"# For the work on {listed(names)}, to go to {key!a}")
            lines.append(f'strategy = NodeAffinitySchedulingStrategy("{target.id}", soft=True)')
        yield Step(
            "Ray spreads work over nodes, and never moves it. When it suits you, start this work "
            "again with `.options(scheduling_strategy=strategy)`. To keep later work together, "
            'start it in a placement group with strategy="PACK".',
            config="\n".join(lines),
        )


def _serve_compaction(inputs: SavingsInputs) -> Step:
    if is_at_least(inputs.ray_version, SERVE_COMPACTS_SINCE):
        where, lines = steps.head_variable(inputs.spec, "RAY_SERVE_USE_PACK_SCHEDULING_STRATEGY")
        text = "Turn on Ray Serve's compaction, which moves replicas onto fewer nodes. Add this to"
        return Step(f"{text} {where}, and start the head again:", config=lines)
    where, lines = steps.head_variable(inputs.spec, "RAY_SERVE_USE_COMPACT_SCHEDULING_STRATEGY")
    since = ".".join(map(str, SERVE_COMPACTS_SINCE))
    return Step(
        f"Turn on Ray Serve's compact scheduling, which packs new replicas, and from Ray {since} "
        f"moves running ones too. Add this to {where}, start the head again, and deploy again:",
        config=lines,
    )
