"""Learns an idle timeout: the one that would have paid best over a node type's recent gaps.

Keeping a node through a gap costs the length of the gap. If the gap ends in time, that saves a boot
and the waiting for it. A gap that outlasts the timeout costs the timeout and saves nothing.
"""

import math
from typing import NamedTuple

import numpy as np

from heliostat.model.reason import counted, duration
from heliostat.planner.history.gaps import LONGEST_GAP_S, SHORTEST_GAP_BOOTS, Gaps

# With few gaps of its own, a type is taken to have had these too, in boot times.
_USUAL_GAPS = np.array([0.25, 0.5, 1, 2, 4, 8, 16, 32, math.inf, math.inf])
_USUAL_WEIGHT = 0.3
# A gap counts half as much once this many later ones have ended.
_HALF_LIFE_GAPS = 100
_STEP = 1.2


class Timeout(NamedTuple):
    seconds: float
    ended: int
    """How many of the recent gaps near its level would have ended within it."""
    gaps: int

    @property
    def evidence(self) -> str:
        timeout = duration(self.seconds)
        if not self.gaps:
            return f"the timeout is {timeout} until Heliostat has seen how soon demand comes back"
        return (
            f"demand for this node type came back within {timeout} after {self.ended} of "
            f"{counted(self.gaps, 'recent drop')}"
        )


def learn_timeout(gaps: Gaps, boot_s: float, level: int, wait_worth: float) -> Timeout:
    rows = np.array([*gaps.ended, *gaps.still_open()], dtype=float).reshape(-1, 5)
    levels, nodes, _, lengths_s, needed_s = rows.T
    has_ended = (np.arange(len(rows)) < len(gaps.ended)) & (lengths_s < LONGEST_GAP_S)
    # The first nodes of a type are needed again sooner than those that only its peaks need.
    nearness = 1 / (1 + (levels - level) ** 2 / (2 * level))
    later = np.maximum(len(gaps.ended) - 1 - np.arange(len(rows)), 0)
    weights = nodes * nearness * 0.5 ** (later / _HALF_LIFE_GAPS)
    # With no node of the type at all, even a short task waits for a whole boot.
    spared_s = np.where(levels == 1, boot_s, needed_s) * has_ended

    all_lengths_s = np.concatenate([lengths_s, _USUAL_GAPS * boot_s])
    all_weights = np.concatenate([weights, np.full(len(_USUAL_GAPS), _USUAL_WEIGHT)])
    saved_s = (1 + wait_worth) * np.concatenate([spared_s, np.full(len(_USUAL_GAPS), boot_s)])
    shortest_s = min(SHORTEST_GAP_BOOTS * boot_s, LONGEST_GAP_S / _STEP**2)
    timeouts_s = np.exp(np.arange(*np.log([shortest_s, LONGEST_GAP_S / _STEP, _STEP])))[:, None]
    # The next gaps will not be exactly as long, so one counts in full only well within a timeout.
    in_time = np.clip((timeouts_s / np.maximum(all_lengths_s, 1e-3) - 0.75) * 2, 0, 1)
    gains = (saved_s * in_time - np.minimum(all_lengths_s, timeouts_s)) @ all_weights
    best_s = float(timeouts_s[np.argmax(gains), 0])

    known = (nearness >= 0.5) & (has_ended | (lengths_s > best_s))
    return Timeout(best_s, int((known & (lengths_s <= best_s)).sum()), int(known.sum()))
