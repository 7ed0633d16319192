"""Room that has only just been taken.

Ray reports a node's load and the queue that it came from at different moments. For a while after
work lands, the node shows as full and the work still as pending, and a quick planner would buy for
it a second time. So room that was seen free counts as free for `load_lag_s` more.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from heliostat.model.resize import growth
from heliostat.model.resources import Resources, size_of, total
from heliostat.model.snapshot import NodeList, Snapshot


@dataclass(frozen=True, slots=True)
class LoadLag:
    nodes: NodeList = field(default_factory=NodeList)
    """As of the last snapshot."""
    taken: tuple[tuple[float, Mapping[str, Resources]], ...] = ()
    """Oldest first: a time, and the room by node id that counts as free until then."""
    free: Mapping[str, Resources] = field(default_factory=dict)
    """By node id, for the nodes on which more counts as free than they report."""

    def next_look_s(self, snapshot: Snapshot, now_s: float) -> float | None:
        """When a snapshot may be new enough for some room to stop counting."""
        if not self.taken:
            return None
        # While no newer one comes, the looks get further apart.
        return now_s + max(self.taken[0][0] - snapshot.time_s, now_s - snapshot.time_s)


def note_load(lag: LoadLag, snapshot: Snapshot, lag_s: float, *, may_grow: bool) -> LoadLag:
    """Room that `snapshot` shows as taken counts as free until a snapshot that is `lag_s` newer.

    The clock alone would not do: while the GCS is slow to answer, the list of work is not renewed.
    """
    nodes, just_taken = snapshot.nodes.by_id, {}
    changed = snapshot.nodes.changed_since(lag.nodes)
    for key in filter(nodes.__contains__, changed):
        # A node that we have not seen before may have been empty a moment ago.
        before = old.available if (old := lag.nodes.by_id.get(key)) else nodes[key].total
        if may_grow and old:
            # Work can land on a node in the same moment in which it grows in place.
            before = total([before, growth(old.total, dict(size_of(nodes[key].total)))])
        if _shrank(before, nodes[key].available):
            just_taken[key] = before
    taken, free = [], dict(lag.free)
    for until_s, rooms in (*lag.taken, (snapshot.time_s + lag_s, just_taken)):
        if until_s <= snapshot.time_s:
            changed += rooms
        elif rooms:
            taken.append((until_s, rooms))
    for key in changed:
        free.pop(key, None)
        earlier = [rooms[key] for _, rooms in taken if key in rooms]
        if earlier and key in nodes:
            free[key] = most = dict(nodes[key].available)
            for resources in earlier:
                most |= {name: n for name, n in resources.items() if n > most.get(name, 0)}
    return LoadLag(snapshot.nodes, tuple(taken), free)


def _shrank(before: Resources, after: Resources) -> bool:
    return before != after and any(after.get(name, 0) < units for name, units in before.items())
