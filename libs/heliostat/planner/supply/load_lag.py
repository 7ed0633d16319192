"""Room that has only just been taken.

Ray reports a node's load and the queue that it came from at different moments. For a while after
work lands, the node shows as full and the work still as pending, and a quick planner would buy for
it a second time. So room that was seen free counts as free for `load_lag_s` more.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from heliostat.model.resources import Resources
from heliostat.model.snapshot import Snapshot


@dataclass(frozen=True, slots=True)
class LoadLag:
    available: Mapping[str, Resources] = field(default_factory=dict)
    """By node id, at the last snapshot."""
    earlier: Mapping[str, tuple[tuple[float, Resources], ...]] = field(default_factory=dict)
    """By node id: room that has since been taken, with the time until which it still counts."""

    def next_look_s(self, snapshot: Snapshot, now_s: float) -> float | None:
        """When a snapshot may be new enough for some room to stop counting."""
        if not self.earlier:
            return None
        until_s = min(entries[0][0] for entries in self.earlier.values())
        # While no newer one comes, the looks get further apart.
        return now_s + max(until_s - snapshot.time_s, now_s - snapshot.time_s)

    def free(self) -> dict[str, Resources]:
        """By node id, for the nodes on which more counts as free than they report."""
        free: dict[str, Resources] = {}
        for node_id, entries in self.earlier.items():
            most = dict(self.available[node_id])
            for _, resources in entries:
                most |= {name: n for name, n in resources.items() if n > most.get(name, 0)}
            free[node_id] = most
        return free


def note_load(lag: LoadLag, snapshot: Snapshot, lag_s: float) -> LoadLag:
    """Room that `snapshot` shows as taken counts as free until a snapshot that is `lag_s` newer.

    The clock alone would not do: while the GCS is slow to answer, the list of work is not renewed.
    """
    available, earlier = {}, {}
    for node in snapshot.nodes:
        available[node.id] = node.available
        # A node that we have not seen before may have been empty a moment ago.
        before = lag.available.get(node.id, node.total)
        entries = lag.earlier.get(node.id, ())
        if before is node.available and not entries:
            continue
        if before is not node.available and _shrank(before, node.available):
            entries = (*entries, (snapshot.time_s + lag_s, before))
        if entries := tuple(entry for entry in entries if entry[0] > snapshot.time_s):
            earlier[node.id] = entries
    return LoadLag(available, earlier)


def _shrank(before: Resources, after: Resources) -> bool:
    return before != after and any(after.get(name, 0) < units for name, units in before.items())
