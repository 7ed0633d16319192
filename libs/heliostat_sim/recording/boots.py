"""How long machines took to start: noted while recording, and turned into supplies for a replay."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence

from heliostat.model.fleet import Fleet
from heliostat.planner.history.history import SEEN_BOOTING_S
from heliostat_sim.cloud.supply import Supply
from heliostat_sim.random_streams import Span
from heliostat_sim.recording.records import BootRecord

# A start that takes more times the median than this was a shortage, which a replay leaves out.
MAX_SPREAD = 3.0


class BootWatch:
    def __init__(self, began_s: float) -> None:
        self._began_s = began_s
        self._starting: set[str] = set()
        self._joined: set[str] = set()

    def news(self, fleet: Fleet) -> list[BootRecord]:
        """The boots that have ended since the last call."""
        boots, starting, joined = [], set(), set()
        for each in fleet.instances.values():
            if each.is_head or each.allocate_time_s is None:
                continue
            if each.join_time_s is None:
                starting.add(each.id)
                continue
            joined.add(each.id)
            # For a node that joined while Heliostat was away, the time is that of finding it.
            was_launched = each.decision_id and each.allocate_time_s >= self._began_s
            was_watched = each.id in self._starting or was_launched
            # Without a config, and on Vertex AI, a machine is first seen when its node joins.
            seconds = each.join_time_s - each.allocate_time_s
            if was_watched and seconds >= SEEN_BOOTING_S and each.id not in self._joined:
                boots.append(BootRecord(each.node_type, round(seconds, 2)))
        self._starting, self._joined = starting, joined
        return boots


def recorded_supplies(boots: Sequence[BootRecord]) -> tuple[dict[str, Supply], Supply]:
    """By node type, and for the types that did not start in the recording."""
    by_type: defaultdict[str, list[BootRecord]] = defaultdict(list)
    for boot in boots:
        by_type[boot.node_type].append(boot)
    return {name: _supply(each) for name, each in sorted(by_type.items())}, _supply(boots)


def _supply(boots: Sequence[BootRecord]) -> Supply:
    if not boots:
        return Supply()
    times_s = sorted(boot.seconds for boot in boots)
    median_s, p95_s = statistics.median_low(times_s), times_s[math.ceil(0.95 * len(times_s)) - 1]
    return Supply(boot=Span(median_s, min(p95_s, MAX_SPREAD * median_s)))
