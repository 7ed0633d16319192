"""Nodes that run nothing, and stay because some program still refers to objects in their store."""

from collections import defaultdict
from collections.abc import Iterator

from heliostat.model.cluster_view import ClusterNode
from heliostat.model.resources import OBJECT_STORE, UNIT
from heliostat.planner.explain.holders import byte_size, elapsed
from heliostat.savings import steps
from heliostat.savings.bill import Bill
from heliostat.savings.inputs import SavingsInputs
from heliostat.savings.saving import Kind, Saving, Step, first_few, nodes_in_words

_LET_GO = Step(
    "In the program that made them, delete each ObjectRef and materialized Dataset that you have "
    "finished with, or write the data to storage first. Ending the program frees them too."
)


def only_objects(inputs: SavingsInputs, bill: Bill) -> Iterator[Saving]:
    holding = [
        each
        for each in inputs.busy_workers
        if each.node and each.node.holds_only_objects and inputs.has_lasted(each)
        if not inputs.holders_of(each)
    ]
    going = bill.would_go(holding)
    by_type = defaultdict(list)
    for node in holding:
        by_type[node.node_type].append(node)
    for nodes in by_type.values():
        if gone := [each for node in nodes for each in going.get(node.id, ())]:
            purpose = "List the objects by size, with the process that refers to each"
            yield Saving(
                Kind.ONLY_OBJECTS,
                f"Only objects keep {nodes_in_words(gone)}",
                bill.claim(gone),
                first_few((_evidence(inputs, each) for each in nodes), len(nodes)),
                (
                    steps.on_the_head(inputs, purpose, "ray", "memory", "--sort-by=OBJECT_SIZE"),
                    _LET_GO,
                    *steps.let_nodes_go(inputs, gone),
                ),
            )


def _evidence(inputs: SavingsInputs, node: ClusterNode) -> str:
    units = node.total.get(OBJECT_STORE, 0) - node.free.get(OBJECT_STORE, 0)
    objects = f"{byte_size(units / UNIT)} of objects" if units > 0 else "objects"
    return f"{node.id} has run nothing for {elapsed(inputs.lasted_s(node))}, and holds {objects}"
