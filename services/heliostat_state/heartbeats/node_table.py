"""The nodes that send heartbeats, and their drains. Values and a time in; no clock, no I/O.

DEAD permits deleting a node's machine, so silence alone never leads to it: a node is DEAD only if
it said that it stopped, or fell silent after it was told to leave.
"""

from collections import Counter, OrderedDict
from dataclasses import dataclass, replace
from typing import NamedTuple

from heliostat.errors import LimitExceededError
from heliostat.model.snapshot import NodeStatus
from heliostat_state import validation
from heliostat_state.heartbeats.report import CountedGroup, Report

MAX_LIVE_NODES = 10_000
MAX_DEAD_NODES = 1000
MAX_HEADS = 1000
MAX_GROUP_BYTES = 16 * 2**20
MAX_ROSTER_BYTES = 32 * 2**20
# Idle times are measured by the node and dated by us, so they wobble by the network's delay.
IDLE_JITTER_S = 0.5


class DrainRequest(NamedTuple):
    is_preemption: bool
    message: str = ""
    deadline_ms: int = 0


@dataclass(slots=True)
class HeartbeatNode:
    report: Report
    heard_s: float
    announced_idle_since_s: float
    """When its idle time began, as of the last change."""
    drain: DrainRequest | None = None
    drain_delivered: bool = False

    @property
    def status(self) -> NodeStatus:
        if self.drain is not None:
            return NodeStatus.DRAINING
        return NodeStatus.RUNNING if self.report.activity else NodeStatus.IDLE

    def idle_s(self, now_s: float) -> float:
        return self.report.idle_s + now_s - self.heard_s if self.report.idle_s else 0.0


class NodeTable:
    """No method looks at more nodes than it changes."""

    def __init__(self, timeout_s: float) -> None:
        self.timeout_s = timeout_s
        self.changes = 0
        """Rises with every change that a reader could see, other than growing idle times."""
        self.unannounced: list[str] = []
        """The nodes, in hex, that have changed since the owner last emptied this list."""
        self.live: OrderedDict[bytes, HeartbeatNode] = OrderedDict()
        """The longest silent first."""
        self.dead: OrderedDict[bytes, HeartbeatNode] = OrderedDict()
        self._heads: OrderedDict[bytes, None] = OrderedDict()
        self._reporters: Counter[CountedGroup] = Counter()
        self._group_bytes = 0
        self._report_bytes = 0

    def hear(self, report: Report, now_s: float) -> DrainRequest | None:
        """Take a heartbeat, and return the drain that its reply delivers."""
        node_id = report.node_id
        old = self.live.get(node_id)
        member = HeartbeatNode(report, now_s, now_s - report.idle_s)
        if report.stopped:
            self._note_head(report)
            if old is not None:
                self._remove(old)
            self._bury(member)
            return None
        if old is None and len(self.live) >= MAX_LIVE_NODES:
            raise LimitExceededError(f"there are already {MAX_LIVE_NODES:,} nodes, the limit")
        size = self._report_bytes + report.size_bytes - (old.report.size_bytes if old else 0)
        if size > MAX_ROSTER_BYTES:
            raise LimitExceededError(
                f"the latest heartbeats of all nodes would take {size:,} bytes, and the limit is "
                f"{MAX_ROSTER_BYTES:,}"
            )
        self._swap_groups(old.report.groups if old else (), report.groups)
        self._report_bytes = size
        self._note_head(report)
        earlier = old or self.dead.pop(node_id, None)
        if earlier is not None and self._drain_stands(earlier, report):
            member.drain, member.drain_delivered = earlier.drain, True
        if old is not None and _says_the_same(old, member):
            member.announced_idle_since_s = old.announced_idle_since_s
        else:
            self._note_change(node_id)
        self.live[node_id] = member
        self.live.move_to_end(node_id)
        return member.drain

    def drain(self, node_id: bytes, drain: DrainRequest) -> str:
        """Return why the node refuses, or nothing if it accepts."""
        if node_id not in self.live and node_id not in self.dead:
            raise validation.unknown_node(node_id)
        member = self.live.get(node_id)
        if node_id in self._heads or (member is not None and member.report.is_head):
            raise validation.head_refusal(node_id)
        if member is None:
            return ""
        if member.drain is None:
            if member.report.activity and not drain.is_preemption:
                return f"the node is not idle: {member.report.activity}"
            self._note_change(node_id)
        if member.drain is None or drain.is_preemption:
            member.drain = drain
        return ""

    def prune(self, now_s: float) -> list[HeartbeatNode]:
        """Remove and return the nodes that have been silent for too long."""
        pruned = []
        while self.live and self.next_prune_s(now_s) <= now_s:
            member = next(iter(self.live.values()))
            self._remove(member)
            if member.drain_delivered:
                self._bury(member)
            pruned.append(member)
        return pruned

    def next_prune_s(self, now_s: float) -> float:
        """No node can fall due before this time, whatever is heard until then."""
        return next((member.heard_s for member in self.live.values()), now_s) + self.timeout_s

    def _drain_stands(self, earlier: HeartbeatNode, report: Report) -> bool:
        if earlier.drain is None or report.node_id in self._heads:
            return False
        if report.instance_id != earlier.report.instance_id:
            # Another machine has taken over the name, and nobody has asked that one to leave.
            return False
        return earlier.drain_delivered or earlier.drain.is_preemption or not report.activity

    def _note_head(self, report: Report) -> None:
        if report.is_head:
            self._heads[report.node_id] = None
            self._heads.move_to_end(report.node_id)
            if len(self._heads) > MAX_HEADS:
                self._heads.popitem(last=False)

    def _remove(self, member: HeartbeatNode) -> None:
        del self.live[member.report.node_id]
        self._swap_groups(member.report.groups, ())
        self._report_bytes -= member.report.size_bytes
        self._note_change(member.report.node_id)

    def _bury(self, member: HeartbeatNode) -> None:
        report = replace(member.report, labels={}, total={}, available={}, demand={}, groups=())
        earlier = self.dead.get(report.node_id)
        if earlier is None or earlier.report != report:
            self._note_change(report.node_id)
        self.dead[report.node_id] = replace(member, report=report)
        if len(self.dead) > MAX_DEAD_NODES:
            self._note_change(self.dead.popitem(last=False)[0])

    def _note_change(self, node_id: bytes) -> None:
        self.changes += 1
        self.unannounced.append(node_id.hex())

    def _swap_groups(self, old: tuple[CountedGroup, ...], new: tuple[CountedGroup, ...]) -> None:
        """Keep count of what the groups would take in Ray's form, or change nothing and raise."""
        before, after = set(old), set(new)
        left, joined = before - after, after - before
        size = self._group_bytes
        size -= sum(group.listed_bytes for group in left if self._reporters[group] == 1)
        size += sum(group.listed_bytes for group in joined if not self._reporters[group])
        if size > MAX_GROUP_BYTES:
            raise LimitExceededError(
                "pending_placement_groups: listed one by one, the bundles of the cluster's groups "
                f"would take {size:,} bytes, and the limit is {MAX_GROUP_BYTES:,}"
            )
        self._group_bytes = size
        self._reporters.update(joined)
        for group in left:
            self._reporters[group] -= 1
            if not self._reporters[group]:
                del self._reporters[group]


def _says_the_same(old: HeartbeatNode, new: HeartbeatNode) -> bool:
    if (old.report, old.status) != (new.report, new.status):
        return False
    if new.status is not NodeStatus.IDLE or new.report.idle_s == old.report.idle_s:
        return True
    return abs(new.announced_idle_since_s - old.announced_idle_since_s) <= IDLE_JITTER_S
