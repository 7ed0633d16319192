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
class Lag:
    available: Mapping[str, Resources] = field(default_factory=dict)
    """By node id, at the last snapshot."""
    earlier: Mapping[str, tuple[tuple[float, Resources], ...]] = field(default_factory=dict)
    """By node id: room that has since been taken, with the time until which it still counts."""

    @property
    def due_s(self) -> float | None:
        """When some room stops counting."""
        return min((entries[0][0] for entries in self.earlier.values()), default=None)

    def free(self) -> dict[str, Resources]:
        """By node id, for the nodes on which more counts as free than they report."""
        free: dict[str, Resources] = {}
        for node_id, entries in self.earlier.items():
            most = dict(self.available[node_id])
            for _, resources in entries:
                most |= {name: n for name, n in resources.items() if n > most.get(name, 0)}
            free[node_id] = most
        return free


def note_load(lag: Lag, snapshot: Snapshot, now_s: float, until_s: float) -> Lag:
    """Room that `snapshot` shows as taken since the last one counts as free until `until_s`."""
    available, earlier = {}, {}
    for node in snapshot.nodes:
        available[node.id] = node.available
        # A node that we have not seen before may have been empty a moment ago.
        before = lag.available.get(node.id, node.total)
        entries = lag.earlier.get(node.id, ())
        if before is not node.available and _shrank(before, node.available):
            entries = (*entries, (until_s, before))
        if entries := tuple(entry for entry in entries if entry[0] > now_s):
            earlier[node.id] = entries
    return Lag(available, earlier)


def _shrank(before: Resources, after: Resources) -> bool:
    return before != after and any(after.get(name, 0) < units for name, units in before.items())
