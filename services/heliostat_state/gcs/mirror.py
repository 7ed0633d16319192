"""The last state that a GCS gave, and whether a new one says anything different.

Two replies about an unchanged cluster never have equal bytes: versions and idle times rise, and
most lists come out of hash tables.
"""

from collections.abc import Hashable, Iterable, Mapping

from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb
from heliostat.model.resources import HEAD_RESOURCE

# The GCS works out idle times from raylets' reports, so they wobble by those reports' delays.
IDLE_JITTER_S = 0.5


class Mirror:
    def __init__(self) -> None:
        self.state = ray_pb.ClusterResourceState()
        self.nodes: dict[bytes, ray_pb.NodeState] = {}
        self.heads: set[bytes] = set()
        """Every node that was ever seen to be a head."""
        self._content: Hashable = None
        self._contents: dict[bytes, bytes] = {}
        """For each node as it was last sent, the same with its lists in order."""
        self._by_content: dict[bytes, ray_pb.NodeState] = {}
        self._idle_since_s: dict[bytes, float] = {}

    def update(self, state: ray_pb.ClusterResourceState, asked_s: float, answered_s: float) -> bool:
        """Take a state that was read between the two times, and return whether it is news."""
        nodes, idle_ms = self._nodes_by_content(state)
        content = _content_beside_nodes(state)
        is_same = content == self._content and nodes.keys() == self._by_content.keys()
        if is_same and not self._idle_time_restarted(idle_ms, asked_s):
            # Readers refer to entries by index, so the lists that they were given must stay.
            self.state.cluster_resource_state_version = state.cluster_resource_state_version
            self.state.last_seen_autoscaler_state_version = state.last_seen_autoscaler_state_version
            for key, node in nodes.items():
                held = self._by_content[key]
                held.idle_duration_ms = node.idle_duration_ms
                held.node_state_version = node.node_state_version
            return False
        changed = (nodes[key] for key in nodes.keys() - self._by_content.keys())
        self.heads.update(each.node_id for each in changed if HEAD_RESOURCE in each.total_resources)
        self.state, self._content, self._by_content = state, content, nodes
        self.nodes = {node.node_id: node for node in nodes.values()}
        self._idle_since_s = {key: answered_s - ms / 1000 for key, ms in idle_ms.items()}
        return True

    def _nodes_by_content(
        self, state: ray_pb.ClusterResourceState
    ) -> tuple[dict[bytes, ray_pb.NodeState], dict[bytes, int]]:
        """Bytes, so that a change in a field that we do not declare counts too; and idle times."""
        nodes, idle_ms, last = {}, {}, self._contents
        self._contents = contents = {}
        for node in state.node_states:
            version, idle = node.node_state_version, node.idle_duration_ms
            node.node_state_version = node.idle_duration_ms = 0
            as_sent = node.SerializeToString(deterministic=True)
            if (content := last.get(as_sent)) is None:
                node.node_activity.sort()
                content = _encode(node)
            contents[as_sent], nodes[content] = content, node
            node.node_state_version, node.idle_duration_ms = version, idle
            if node.status == ray_pb.IDLE:
                idle_ms[node.node_id] = idle
        return nodes, idle_ms

    def _idle_time_restarted(self, idle_ms: Mapping[bytes, int], asked_s: float) -> bool:
        # Measured from the last news rather than the last poll, so that small restarts add up.
        return any(
            asked_s - ms / 1000 > self._idle_since_s[key] + IDLE_JITTER_S
            and ms != self.nodes[key].idle_duration_ms
            for key, ms in idle_ms.items()
        )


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
