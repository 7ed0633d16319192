"""Invariant: the planner does not ask for one round after another. It also counts the levers."""

from collections import Counter

from heliostat.model.provider import WaitReason
from heliostat.model.reason import Code
from heliostat.planner.plan import plan_round
from tests.faults.virtual_time import current_process

MOST_DUE_AT_ONCE = 10
PUT_OFF = "work waits: SHORT_BACKLOG"
HISTORY_READ = "what was learnt is read after a restart"
LEARNT_TIMEOUT = "a learnt idle timeout ends"
DEFAULT_GANG_DEADLINE = "the default gang deadline passes"
SHORTAGE_DEADLINE = "a type with no capacity is left early"


class Rounds:
    def __init__(self, world):
        self._world = world
        self._due_at_once = Counter()
        """By process: how many of its latest rounds have asked for the next one at once."""

    def plan_round(self, memory, view, now_s, mode):
        world, process = self._world, current_process.get()
        stored = memory.history.types
        if process not in self._due_at_once and stored and stored != world.levers.stored:
            world.trace.note(HISTORY_READ)
        plan, memory = plan_round(memory, view, now_s, mode)
        is_due = plan.due_s is not None and plan.due_s <= now_s
        self._due_at_once[process] = self._due_at_once[process] + 1 if is_due else 0
        if self._due_at_once[process] > MOST_DUE_AT_ONCE:
            world.trace.violate("quiet", "every round asks for the next one at once")
        for name in self._levers_in(plan, view):
            world.trace.counts[name] = 1
        return plan, memory

    def _levers_in(self, plan, view):
        """Those that the instances' reason codes do not tell apart."""
        policy = view.spec.policy
        if any(each.reason.code == Code.SHORT_BACKLOG for each in plan.unmet):
            yield PUT_OFF
        for each in plan.removals:
            code = each.reason.code
            is_short = view.fleet.instances[each.instance_id].hindrance is WaitReason.NO_CAPACITY
            if code == Code.IDLE_TIMEOUT and "learnt idle timeout" in each.reason.message:
                yield LEARNT_TIMEOUT
            elif code == Code.GANG_DEADLINE and policy.gang_deadline_s is None:
                yield DEFAULT_GANG_DEADLINE
            elif code == Code.STALLED and is_short and policy.capacity_deadline_s is None:
                yield SHORTAGE_DEADLINE
