"""Says how many nodes of a type to keep: as many as the work needed within the learnt timeout.

It does not matter which nodes those are. A node that Ray has just used for one small task may go at
once, if the others have room enough. A large node that small work has settled on counts as one of
those kept, since the same would happen to any node that was kept in its place.
"""

import math

from heliostat.model.spec import ClusterSpec
from heliostat.planner.history.gaps import SHORTEST_GAP_BOOTS
from heliostat.planner.history.history import History
from heliostat.planner.history.idle_timeout import Timeout
from heliostat.planner.history.utilization import UsualWork
from heliostat.planner.inputs import PlanInputs

# It takes this many gaps to keep a node past Ray's timeout, where a far cheaper type exists. Small
# work that settles on it meanwhile could hold it for hours.
FEWEST_GAPS = 3


class WarmPool:
    def __init__(self, spec: ClusterSpec, history: History, node_type: str) -> None:
        self._known = history.of(node_type)
        self._wait_worth = self._known.wait_worth(spec.trade_off)
        self.shortest_timeout_s = SHORTEST_GAP_BOOTS * self._known.boot_s
        cheaper = history.measured.usual_work.get(node_type, UsualWork()).cheaper_sizes
        self._unproven_s = spec.idle_timeout_of(node_type) if cheaper else math.inf

    def kept_until_s(self, hosts: int) -> float:
        """Until when the type is to have this many hosts that take work or are on their way."""
        last_s = self._known.gaps.last_needed_s(max(hosts, 1))
        return last_s + self.timeout(hosts).seconds if math.isfinite(last_s) else last_s

    def timeout(self, hosts: int) -> Timeout:
        # Levels within a fifth of each other share a timeout.
        level = round(1.2 ** round(math.log(max(hosts, 1), 1.2)))
        best = self._known.timeout(level, self._wait_worth)
        if best.ended < FEWEST_GAPS and best.seconds > self._unproven_s:
            return Timeout(self._unproven_s, 0, 0)
        return best


def warm_pool(inputs: PlanInputs, node_type: str) -> WarmPool | None:
    """None if the config's idle timeout holds, as it does until a node has been seen to boot."""
    has_history = bool(inputs.memory.history.of(node_type).boots_s)
    is_learnt = has_history and inputs.spec.learns_idle_timeout(node_type)
    return WarmPool(inputs.spec, inputs.memory.history, node_type) if is_learnt else None
