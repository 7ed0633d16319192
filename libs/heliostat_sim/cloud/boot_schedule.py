"""Boot delays and pre-emptions that belong to a place and a time, and not to a launch.

A replica takes the lowest free slot of its type. So two autoscalers that hold as many machines at
some time meet the same pre-emptions then, however differently they got there.
"""

import heapq
import math
from collections import Counter, defaultdict

from heliostat_sim.random_streams import Span, stream

# Machines that get the same slot within one such window take equally long to boot.
BOOT_WINDOW_S = 600.0


class BootSchedule:
    def __init__(self, seed: int, start_s: float) -> None:
        self._seed = seed
        self._start_s = start_s
        self._made: Counter[str] = Counter()
        self._free: defaultdict[str, list[int]] = defaultdict(list)

    def take(self, node_type: str) -> int:
        if self._free[node_type]:
            return heapq.heappop(self._free[node_type])
        self._made[node_type] += 1
        return self._made[node_type]

    def give_back(self, node_type: str, slot: int) -> None:
        heapq.heappush(self._free[node_type], slot)

    def boot_s(self, node_type: str, slot: int, host: int, boot: Span, now_s: float) -> float:
        if boot.p95_s is None:
            return boot.median_s
        window = int((now_s - self._start_s) // BOOT_WINDOW_S)
        return boot.draw(stream(self._seed, "boot", node_type, slot, host, window))

    def next_preemption_s(self, node_type: str, slot: int, per_hour: float, now_s: float) -> float:
        """The slot's next event in a Poisson process, which is drawn in windows of its mean gap."""
        gap_s = 3600 / per_hour if per_hour > 0 else math.inf
        if gap_s == math.inf:
            return math.inf
        window = int((now_s - self._start_s) // gap_s)
        while True:
            random = stream(self._seed, "preemption", node_type, slot, window)
            offset = random.expovariate(1.0)
            while offset < 1:
                if (time_s := self._start_s + (window + offset) * gap_s) > now_s:
                    return time_s
                offset += random.expovariate(1.0)
            window += 1
