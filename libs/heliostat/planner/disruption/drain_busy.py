"""Chooses the busy nodes that can be *closed*: drained with no deadline, so that tasks finish.

Closing cannot be undone, so only nodes that run plain tasks with small results are closed.

This is what such a drain did to other work on Ray 2.61:

- A result in the object store (over 100 KB) kept the node up, taking no work, while it was in use.
- An actor ran on and kept the node. Ray Data sent it no more work, and could stall.
- New tasks for a placement group's bundles waited. Ray Train restarted its worker after 2 min.
- The node exited under a driver, or under the owner of an actor elsewhere, and so ended it.
- A Serve replica served until its successor did. Serve's proxy failed its health check at once, and
  kept the node up for 30 s.
"""

from collections import Counter
from collections.abc import Iterator

from heliostat.model.cluster_view import ClusterNode
from heliostat.model.fleet import Drain, Instance
from heliostat.model.reason import Reason
from heliostat.model.resources import size_of
from heliostat.planner.demand.backlog import LONG_WAIT_S
from heliostat.planner.disruption.budget import Candidate, Removals
from heliostat.planner.supply.capacity import Replica

# One step replaces this share of the nodes in question, unless one launch needs more places.
SHARE_AT_ONCE = 0.25


def nodes_to_close(removals: Removals, replicas: list[Replica], reason: Reason) -> list[Candidate]:
    """Those that can be closed now, from the least used."""
    if not replicas or not _may_close_more(removals):
        return []
    busy = [hosts[0] for hosts in replicas if _may_close(removals, hosts[0])]
    removals.needs_actor_list |= bool(busy)
    snapshot = removals.inputs.view.snapshot
    safe = (each for each in busy if each.node and snapshot.can_be_closed(each.node))
    by_use = sorted(safe, key=lambda x: (_used_share(x), x.id))
    return [Candidate([x], reason, Drain.CLOSE) for x in _leaving_a_place(removals, by_use)]


def _leaving_a_place(removals: Removals, nodes: list[ClusterNode]) -> Iterator[ClusterNode]:
    """Closed nodes never take the last place of a type or of the cluster.

    A large result keeps a closed node up until the job ends, and the job needs a node to get there.
    """
    inputs = removals.inputs
    closed = _closed_by_type(removals)
    workers = inputs.capacity.count().workers.total()
    for node in nodes:
        known = inputs.spec.node_types.get(node.node_type)
        if known and closed[known.name] + 1 < known.max_workers and closed.total() + 1 < workers:
            closed[known.name] += 1
            yield node


def has_place_left(removals: Removals, node_type: str) -> bool:
    """Whether the type could still have an open node, if one more were closed."""
    most = removals.inputs.spec.node_types[node_type].max_workers
    return _closed_by_type(removals)[node_type] + 1 < most


def _closed_by_type(removals: Removals) -> Counter[str]:
    closed = Counter(each.node_type for each in _already_closed(removals))
    closed.update(x.node_type for x in removals.removed.values() if x.drain is Drain.CLOSE)
    return closed


def _already_closed(removals: Removals) -> list[Instance]:
    instances = removals.inputs.view.fleet.instances.unsettled.values()
    return [each for each in instances if each.is_closed]


def _may_close_more(removals: Removals) -> bool:
    """Nodes are closed step by step, and never most of a cluster whose tasks run for hours."""
    inputs = removals.inputs
    closed = _already_closed(removals)
    return (
        inputs.spec.policy.close_busy_nodes
        and not inputs.spec.traits.removes_by_count
        and all(each.lingers(inputs.now_s) for each in closed)
        and 2 * len(closed) < removals.count.workers.total()
    )


def _may_close(removals: Removals, node: ClusterNode) -> bool:
    inputs = removals.inputs
    if node.node is None or node.instance is None or node.idle_since_s is not None:
        return False
    # The provider deletes a whole replica once one of its hosts has exited.
    return (
        not node.instance.replica_id
        # Where two kinds of work take turns, each turn must be worth its boot.
        and inputs.now_s >= (node.instance.join_time_s or 0) + LONG_WAIT_S
        and removals.can_go(node, busy_too=True)
        and inputs.memory.tasks.shows_small_results(node.node_type, inputs.now_s)
    )


def _used_share(node: ClusterNode) -> float:
    return sum(1 - node.free.get(name, 0) / units for name, units in size_of(node.total))
