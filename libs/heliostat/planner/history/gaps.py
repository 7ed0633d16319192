"""The gaps between a node's falling unneeded and a node of its type being needed again.

Nodes of a type stand in for each other, so gaps belong to *levels*. If the work needs 5 nodes, then
3, and a minute later 4, level 4 has had a gap of a minute, and the gap of level 5 is still open.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

MAX_GAPS = 300
# A shorter pause, in boot times, is only the moment between two tasks. Every timeout outlasts it.
SHORTEST_GAP_BOOTS = 0.1
# No node is kept idle for longer, so a longer gap is the same as one that never ends.
LONGEST_GAP_S = 7200.0
# A rise by many nodes is recorded as this many gaps, so that it does not push out all the others.
GAPS_PER_RISE = 6


class Gap(NamedTuple):
    level: int
    nodes: float
    """How many levels it stands for."""
    end_s: float
    length_s: float
    needed_s: float
    """For how much of the next boot time the level was needed. Work would have waited that long."""


class Peak(NamedTuple):
    nodes: int
    until_s: float


@dataclass(frozen=True, slots=True)
class Gaps:
    needed: int = 0
    since_s: float = 0.0
    peaks: tuple[Peak, ...] = ()
    """The open gaps, highest and oldest first: each level, and when it was last needed."""
    ended: tuple[Gap, ...] = ()

    def last_needed_s(self, level: int) -> float:
        """Infinite for a level that is needed now."""
        if level <= self.needed:
            return math.inf
        return next((x.until_s for x in reversed(self.peaks) if x.nodes >= level), -math.inf)

    def most_since(self, time_s: float) -> int:
        return next((each.nodes for each in self.peaks if each.until_s >= time_s), self.needed)

    def still_open(self) -> list[Gap]:
        """With their lengths as of `since_s`."""
        lows = [each.nodes for each in self.peaks[1:]] + [self.needed]
        return [
            gap
            for peak, low in zip(self.peaks, lows, strict=False)
            for gap in _gaps(low, peak.nodes, self.since_s, self.since_s - peak.until_s)
        ]


def note_need(gaps: Gaps, needed: int, foreseen: int, boot_s: float, now_s: float) -> Gaps:
    """Keeping a node would have gained nothing at the levels that a forecast had `foreseen`."""
    if needed == gaps.needed:
        return gaps
    ended = list(gaps.ended)
    for index, gap in reversed(list(enumerate(ended))):
        if gap.end_s + boot_s <= gaps.since_s:
            break
        if gap.level <= gaps.needed:
            more_s = min(now_s, gap.end_s + boot_s) - gaps.since_s
            ended[index] = gap._replace(needed_s=gap.needed_s + more_s)
    peaks, low = list(gaps.peaks), gaps.needed
    while peaks and peaks[0].until_s < now_s - LONGEST_GAP_S:
        high = peaks.pop(0).nodes
        ended += _gaps(peaks[0].nodes if peaks else low, high, now_s, LONGEST_GAP_S)
    if needed < low:
        peaks.append(Peak(low, now_s))
    while peaks and low < needed:
        peak = peaks.pop() if peaks[-1].nodes <= needed else peaks[-1]
        if (length_s := now_s - peak.until_s) >= SHORTEST_GAP_BOOTS * boot_s:
            length_s = LONGEST_GAP_S if low < foreseen else length_s
            ended += _gaps(low, min(peak.nodes, needed), now_s, length_s)
        low = peak.nodes
    return Gaps(needed, now_s, tuple(peaks), tuple(ended[-MAX_GAPS:]))


def _gaps(low: int, high: int, end_s: float, length_s: float) -> list[Gap]:
    """For the levels above `low`, up to `high`."""
    count = min(high - low, GAPS_PER_RISE)
    step = (high - low) / count
    return [
        Gap(low + math.ceil(step * (n + 0.5)), step, end_s, length_s, 0.0) for n in range(count)
    ]
