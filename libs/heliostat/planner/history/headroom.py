"""Learns how many nodes to have ready beyond those that the work needs.

While the need keeps growing, an idle timeout is no help, since no node falls idle. A node that is
launched ahead is of use for as long as the need is above what it was a boot time before. It pays if
that is a large enough share of the time.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# The past counts e times less for each of this many boot times.
FADES_BOOTS = 20
MAX_NEEDS = 500

_STEPS_PER_BOOT = 10
_AGES_BOOTS = np.arange(3 * FADES_BOOTS * _STEPS_PER_BOOT) / _STEPS_PER_BOOT
_WEIGHTS = np.exp(-_AGES_BOOTS / FADES_BOOTS) / (FADES_BOOTS * _STEPS_PER_BOOT)


class Need(NamedTuple):
    since_s: float
    nodes: int


class Headroom(NamedTuple):
    nodes: int = 0
    growing: float = 0.0
    """The share of the recent time in which the need had grown by that many within a boot time."""


def with_need(needs: Sequence[Need], need: Need, boot_s: float) -> tuple[Need, ...]:
    first = bisect_left(needs, (need.since_s - (_AGES_BOOTS[-1] + 1) * boot_s,))
    # The first one is no growth, since nothing is known of the time before it.
    return (*needs[max(first - 1, 0) :], need)[-MAX_NEEDS:]


def learn_headroom(
    needs: Sequence[Need], boot_s: float, wait_worth: float, now_s: float
) -> Headroom:
    if not (needs and needs[-1].nodes):
        return Headroom()
    times_s, nodes = np.array(needs, dtype=float).T

    past_s = now_s - _AGES_BOOTS * boot_s
    positions = np.searchsorted(times_s, [past_s, past_s - boot_s], side="right") - 1
    later, earlier = nodes[np.maximum(positions, 0)]
    grown, found = later - earlier, Headroom()
    # The limit keeps a few large bursts from calling for as many nodes again.
    for spare in range(1, math.ceil(math.sqrt(nodes[-1]) / 2) + 1):
        if (share := float(_WEIGHTS[grown >= spare].sum())) * (1 + wait_worth) <= 1:
            break
        found = Headroom(spare, share)
    return found
