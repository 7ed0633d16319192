"""Asks for room for the work on nodes that are draining, as after a pre-emption notice.

Tasks and plain actors show as pending only once their node has gone, so their room is bought ahead.
Ray Serve does not wait: it creates a successor for each replica at once, which is first pending
work and then runs beside the old replica. Room that was also asked for here would be bought twice.
"""

from heliostat.model.cluster_view import ClusterView
from heliostat.model.demand import GROUP_LABEL_PREFIX, Bundle, Demand, LabelRule, Request, Selector
from heliostat.model.resources import ACCELERATOR_LABEL, Shape, smallest, to_shape
from heliostat.model.snapshot import Node, NodeStatus, Snapshot
from heliostat.model.spec import NodeType


def replacements(view: ClusterView) -> Demand:
    """One request for each node, since Ray does not say how its use divides into tasks."""
    spec, requests = view.spec, []
    for instance in view.fleet.instances.unsettled.values():
        if instance.leaves_slowly and spec.policy.replace_preempted and not instance.is_head:
            for node in view.snapshot.nodes.of_instance(instance.id):
                if node.status is NodeStatus.DRAINING and (shape := _stays(node, view.snapshot)):
                    selectors = _like(node, spec.node_types.get(instance.node_type))
                    requests.append(Request(Bundle(shape, selectors), 1))
    return Demand(tuple(requests))


def _stays(node: Node, snapshot: Snapshot) -> Shape:
    """What is in use by the work that stays on the node until it ends or the node does."""
    used = dict(node.used)
    return to_shape(smallest(used, snapshot.use_besides_serve.get(node.id, used)))


def _like(node: Node, node_type: NodeType | None) -> tuple[Selector, ...]:
    """Ray does not say which labels the work asked for, so the same ones are preferred."""
    declared = node_type.labels if node_type else {}
    same = {key: LabelRule(key, (value,)) for key, value in sorted(declared.items())}
    # Its group may have to stay spread, so no node with another of its bundles will do.
    apart = [
        LabelRule(k, (v,), True)
        for k, v in sorted(node.labels.items())
        if k.startswith(GROUP_LABEL_PREFIX)
    ]
    needed = [same[ACCELERATOR_LABEL]] if ACCELERATOR_LABEL in same else []
    return tuple(dict.fromkeys([(*same.values(), *apart), (*needed, *apart)]))
