"""What holds an instance up, in the words that Kubernetes has for a pod."""

import re

from heliostat.api.instances.v1 import instances_pb2

# What `kubectl get pods` or `describe pod` would show.
_STATES = {
    instances_pb2.HINDRANCE_NOT_CREATED: "not created",
    instances_pb2.HINDRANCE_GATED: "SchedulingGated",
    instances_pb2.HINDRANCE_PROVISIONING: "Unschedulable",
    instances_pb2.HINDRANCE_NO_CAPACITY: "Unschedulable",
    instances_pb2.HINDRANCE_CRASH_LOOP: "in CrashLoopBackOff",
    instances_pb2.HINDRANCE_NOT_READY: "not Ready",
}
# For these, the detail begins with the reason that Kubernetes gave, such as `ImagePullBackOff: `.
_WITH_A_REASON = (
    instances_pb2.HINDRANCE_UNSCHEDULABLE,
    instances_pb2.HINDRANCE_IMAGE_PULL,
    instances_pb2.HINDRANCE_CANNOT_START,
)
_REASON = re.compile(r"([A-Z][A-Za-z]+)(?:: |$)")


def held_up_state(hindrance: instances_pb2.Hindrance.ValueType, detail: str) -> tuple[str, str]:
    """The state in Kubernetes's words, and the rest of the detail."""
    if hindrance in _WITH_A_REASON and (reason := _REASON.match(detail)):
        return reason[1], detail[reason.end() :]
    return _STATES.get(hindrance, "Pending"), detail
