"""The provider's words on why a node does not come, which a report gives once.

The same words are in the plan's summary, in the reason why work waits and in a back-off. Each of
those must make sense by itself in the API, but on one screen they would crowd out all else.
"""

import re
from collections.abc import Iterable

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
# The scheduler ends nearly every message with what it could not do about it either.
_SCHEDULERS_END = re.compile(r"(?<=\.) (no new claims to deallocate|preemption: 0/\d+ nodes).*")


def held_up_state(hindrance: instances_pb2.Hindrance.ValueType, detail: str) -> tuple[str, str]:
    """The state in Kubernetes's words, and the rest of the detail."""
    if hindrance in _WITH_A_REASON and (reason := _REASON.match(detail)):
        return reason[1], detail[reason.end() :]
    return _STATES.get(hindrance, "Pending"), detail


def shortened(detail: str) -> str:
    return _SCHEDULERS_END.sub("", detail)


def causes_of(backoffs: Iterable[instances_pb2.Backoff]) -> list[str]:
    """Each one's message, and the provider's words in it, which follow ours and a colon."""
    messages = [each.message for each in backoffs]
    return messages + [words for each in messages if (words := each.partition(": ")[2])]


def without(causes: Iterable[str], sentence: str) -> str:
    """The sentence, with no cause that another line gives. A cause follows a colon."""
    for cause in sorted(filter(None, causes), key=len, reverse=True):
        sentence = re.sub(rf": {re.escape(cause)}(?=$|[;,.] )", "", sentence)
    return sentence
