"""The last state that a GCS gave, and what a new one says differently.

Two replies about an unchanged cluster never have equal bytes: versions and idle times rise, and
most lists come out of hash tables.
"""

from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from itertools import compress
from operator import methodcaller, ne

from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb
from heliostat.model.resources import HEAD_RESOURCE

# The GCS works out idle times from raylets' reports, so they wobble by those reports' delays.
IDLE_JITTER_S = 0.5


class Mirror:
    """Node ids are in hex."""

    def __init__(self) -> None:
        self.header = ray_pb.ClusterResourceState()
        """The state without its nodes. Readers refer to its entries by index, so it is replaced
        only when its content changes."""
        self.heads: set[str] = set()
        """Every node that was ever seen to be a head."""
        self.positions: dict[str, int] = {}
        """Of each node in the last reply. The keys stay in the order in which they first came."""
        self._ids: list[str] = []
        self._nodes: list[ray_pb.NodeState] = []
        """Those of the last reply, with their versions and idle times cleared."""
        self._idle_ms: dict[str, int] = {}
        self._idle_since_s: dict[str, float] = {}
        self._content: Hashable = None

    def node(self, node_id: str) -> ray_pb.NodeState | None:
        return self._nodes[self.positions[node_id]] if node_id in self.positions else None

    def nodes(self) -> Sequence[ray_pb.NodeState]:
        """Those of the last reply. A later reply does not change the list."""
        return self._nodes

    def state(self, node_ids: Iterable[str] | None = None) -> ray_pb.ClusterResourceState:
        """A copy of the state, with these nodes or else with all."""
        state = ray_pb.ClusterResourceState()
        state.CopyFrom(self.header)
        ids = [
            each
            for each in (self.positions if node_ids is None else node_ids)
            if each in self.positions
        ]
        state.node_states.extend(self._nodes[self.positions[each]] for each in ids)
        for node_id, node in zip(ids, state.node_states, strict=True):
            node.node_state_version = state.cluster_resource_state_version
            node.idle_duration_ms = self._idle_ms.get(node_id, 0)
        return state

    def update(
        self, state: ray_pb.ClusterResourceState, asked_s: float, answered_s: float
    ) -> list[str] | None:
        """Take over a state that was read between the two times.

        Returns None if it says nothing new, and otherwise the nodes that are new, changed or gone.
        """
        nodes = list(state.node_states)
        state.ClearField("node_states")
        changed = self._update_nodes(nodes, asked_s, answered_s)
        if (content := _content_beside_nodes(state)) != self._content:
            self.header, self._content = ray_pb.ClusterResourceState(), content
            self.header.CopyFrom(state)
            return changed
        self.header.cluster_resource_state_version = state.cluster_resource_state_version
        self.header.last_seen_autoscaler_state_version = state.last_seen_autoscaler_state_version
        return changed or None

    def _update_nodes(
        self, nodes: list[ray_pb.NodeState], asked_s: float, answered_s: float
    ) -> list[str]:
        """Most nodes are as they were and where they were. No Python code runs for those."""
        deque(map(methodcaller("ClearField", "node_state_version"), nodes), maxlen=0)
        idle_ms: dict[int, int] = {}

        def take_idle_time(position: int) -> None:
            if position < len(nodes) and position not in idle_ms:
                node = nodes[position]
                if node.status == ray_pb.IDLE:
                    idle_ms[position] = node.idle_duration_ms
                node.idle_duration_ms = 0

        for node_id in self._idle_ms:
            take_idle_time(self.positions[node_id])
        differing = list(compress(range(len(nodes)), map(ne, nodes, self._nodes)))
        differing += range(len(self._nodes), len(nodes))
        ids = self._ids[: len(nodes)] + [""] * (len(nodes) - len(self._ids))
        moved, changed = {}, []
        for position in differing:
            take_idle_time(position)
            ids[position] = node_id = nodes[position].node_id.hex()
            moved[node_id] = position
            if not _is_same(self.node(node_id), nodes[position]):
                changed.append(node_id)
                if HEAD_RESOURCE in nodes[position].total_resources:
                    self.heads.add(node_id)
        displaced = [
            *(self._ids[n] for n in differing if n < len(self._ids)),
            *self._ids[len(nodes) :],
        ]
        for node_id in (each for each in displaced if each not in moved):
            changed.append(node_id)
            self.positions.pop(node_id, None)
        self.positions.update(moved)
        self._ids, self._nodes = ids, nodes
        return self._update_idle_times(
            {ids[n]: ms for n, ms in idle_ms.items()}, changed, asked_s, answered_s
        )

    def _update_idle_times(
        self, idle_ms: dict[str, int], changed: Sequence[str], asked_s: float, answered_s: float
    ) -> list[str]:
        """Returns `changed`, and the nodes that were busy for a moment between two polls."""
        since_s, news = self._idle_since_s, dict.fromkeys(changed)
        for node_id, ms in idle_ms.items():
            # Measured from the last news rather than the last poll, so that small restarts add up.
            is_later = node_id in news or asked_s - ms / 1000 > since_s[node_id] + IDLE_JITTER_S
            if is_later and (node_id in news or ms != self._idle_ms[node_id]):
                since_s[node_id], news[node_id] = answered_s - ms / 1000, None
        for node_id in (each for each in changed if each not in idle_ms):
            since_s.pop(node_id, None)
        self._idle_ms = idle_ms
        return list(news)


def _is_same(old: ray_pb.NodeState | None, new: ray_pb.NodeState) -> bool:
    """Messages are compared whole, so a change in a field that we do not declare counts too."""
    if old is None or sorted(old.node_activity) != sorted(new.node_activity):
        return False
    old.node_activity[:] = new.node_activity
    return old == new


def floor_content(state: ray_pb.ClusterResourceState) -> Hashable:
    """What `request_resources` asks for, in a form that ignores order."""
    copies = ray_pb.ClusterResourceState(
        cluster_resource_constraints=state.cluster_resource_constraints
    )
    return tuple(_counted(each.resource_requests) for each in copies.cluster_resource_constraints)


def _content_beside_nodes(original: ray_pb.ClusterResourceState) -> Hashable:
    state = ray_pb.ClusterResourceState(
        pending_resource_requests=original.pending_resource_requests,
        pending_gang_resource_requests=original.pending_gang_resource_requests,
    )
    for gang in state.pending_gang_resource_requests:
        _sort_labels(gang.requests)
        for selector in gang.bundle_selectors:
            _sort_labels(selector.resource_requests)
            if selector.HasField("locality_requirement"):
                _sort_selector(selector.locality_requirement.label_selector)
    unknown = UnknownFieldSet(original)
    return (
        _counted(state.pending_resource_requests),
        _unordered(state.pending_gang_resource_requests),
        floor_content(original),
        original.cluster_session_name,
        tuple((unknown[n].field_number, unknown[n].data) for n in range(len(unknown))),
    )


def _counted(entries: Iterable[ray_pb.ResourceRequestByCount]) -> tuple[bytes, ...]:
    _sort_labels(entry.request for entry in entries)
    return _unordered(entries)


def _sort_labels(requests: Iterable[ray_pb.ResourceRequest]) -> None:
    # The selectors themselves are in order of preference, which is content.
    for request in requests:
        for selector in request.label_selectors:
            _sort_selector(selector)


def _sort_selector(selector: ray_pb.LabelSelector) -> None:
    for rule in selector.label_constraints:
        rule.label_values.sort()
    if len(selector.label_constraints) > 1:
        selector.label_constraints.sort(key=_encode)


def _unordered(messages: Iterable[Message]) -> tuple[bytes, ...]:
    return tuple(sorted(map(_encode, messages)))


def _encode(message: Message) -> bytes:
    return message.SerializeToString(deterministic=True)
