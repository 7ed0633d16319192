"""One node of the model cluster."""

from collections.abc import Mapping

from heliostat.model.resources import UNIT, Resources
from heliostat.model.snapshot import Node, NodeStatus
from heliostat_sim.ray.jobs import Job
from heliostat_sim.ray.node_resources import Grant, NodeResources

# Ray treats all nodes that are less used than this as equally good.
SPREAD_THRESHOLD = 0.5
OBJECT_STORE = "object_store_memory"

_CRITICAL = ("CPU", "memory")


class Raylet:
    def __init__(
        self,
        node_id: str,
        instance_id: str,
        node_type: str,
        ip: str,
        total: Resources,
        labels: Mapping[str, str],
        now_s: float,
    ) -> None:
        self.id = node_id
        self.instance_id = instance_id
        self.node_type = node_type
        self.ip = ip
        self.total = {OBJECT_STORE: 2**30 * UNIT, f"node:{ip}": UNIT, **total}
        self.labels = {"ray.io/node-id": node_id, "ray.io/node-group": node_type, **labels}
        self.has_gpu = bool(total.get("GPU"))
        self.room = NodeResources(self.total)
        self.grants: dict[tuple[Job, int], Grant] = {}
        """By job and index of its bundle."""
        self.objects = 0
        self.has_proxy = False
        """Serve's proxy is modelled only while it keeps a draining node up."""
        self.draining = False
        self.stopped = False
        """Its process has ended, which Ray may not have noticed yet."""
        self.dead = False
        self.hidden = False
        self.idle_since_s: float | None = now_s
        self.turns_s: list[float] = []
        """The times at which it turned busy, idle, busy and so on."""
        self.score = 0.0
        """Ray's default scheduling prefers the lowest."""

    @property
    def is_busy(self) -> bool:
        return not self.stopped and bool(self.grants or self.objects or self.has_proxy)

    @property
    def takes_work(self) -> bool:
        return not (self.draining or self.stopped or self.hidden)

    def note_change(self, now_s: float) -> None:
        if self.is_busy != len(self.turns_s) % 2:
            self.turns_s.append(now_s)
            if not self.stopped:
                self.idle_since_s = None if self.is_busy else now_s
        used = 0.0
        for name in _CRITICAL:
            if units := self.total.get(name):
                used = max(used, 1 - self.room.free[name] / units)
        self.score = used if used >= SPREAD_THRESHOLD else 0.0

    def report(self, markers: Mapping[str, str]) -> Node:
        """`markers` are the labels of the placement groups that have a bundle here."""
        if self.dead:
            return Node(self.id, self.instance_id, self.node_type, NodeStatus.DEAD, ip=self.ip)
        free = {name: n for name, n in self.room.free.items() if n or name not in self.total}
        if self.objects:
            free[OBJECT_STORE] = self.total[OBJECT_STORE] // 2
        used = (name for name, units in self.total.items() if free.get(name, 0) < units)
        activity = [f"Resource: {name} currently in use." for name in used]
        if self.grants or self.has_proxy:
            activity.append("Busy workers on node.")
        status = NodeStatus.RUNNING if self.idle_since_s is None else NodeStatus.IDLE
        return Node(
            self.id,
            self.instance_id,
            self.node_type,
            NodeStatus.DRAINING if self.draining else status,
            self.total,
            free,
            {**self.labels, **markers} if markers else self.labels,
            self.ip,
            None if self.draining else self.idle_since_s,
            tuple(activity),
        )
