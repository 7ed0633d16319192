"""What the events of Cluster Autoscaler and Karpenter say about a pod."""

from datetime import UTC, datetime

import pytest
from lightkube.models.core_v1 import ObjectReference
from lightkube.models.meta_v1 import ObjectMeta
from lightkube.resources.core_v1 import Event

from heliostat.model.provider import WaitReason
from heliostat_instances.providers.kuberay.provisioning_events import verdicts

POD = ObjectReference(kind="Pod", name="pod")
TRIGGERED, NOMINATED = ("TriggeredScaleUp", POD), ("Nominated", POD)


def claim(name):
    return "InsufficientCapacityError", ObjectReference(kind="NodeClaim", name=name)


@pytest.mark.parametrize(
    ("story", "is_coming"),
    [
        ([TRIGGERED], True),
        ([TRIGGERED, ("FailedScaleUp", POD)], False),
        ([TRIGGERED, ("FailedScaleUp", POD), TRIGGERED], True),
        ([TRIGGERED, ("NotTriggerScaleUp", POD)], False),
        ([NOMINATED, ("FailedScheduling", POD)], False),
        ([NOMINATED, ("InsufficientCapacityError", POD)], False),
        ([NOMINATED, claim("gpu-x7k2p")], False),
        ([NOMINATED, claim("another")], True),
        ([NOMINATED, claim("gpu-x7k2p"), NOMINATED], True),
        ([NOMINATED, ("NotTriggerScaleUp", POD)], True),
        ([TRIGGERED, ("FailedScheduling", POD)], True),
    ],
)
def test_latest_word_of_each_node_autoscaler_counts(story, is_coming):
    events = [
        Event(
            metadata=ObjectMeta(),
            involvedObject=subject,
            reason=reason,
            message="Pod should schedule on: nodeclaim/gpu-x7k2p",
            lastTimestamp=datetime.fromtimestamp(second, UTC),
        )
        for second, (reason, subject) in enumerate(story)
    ]
    expected = WaitReason.PROVISIONING if is_coming else WaitReason.NO_CAPACITY
    assert {pod: each[0] for pod, each in verdicts(reversed(events)).items()} == {"pod": expected}
