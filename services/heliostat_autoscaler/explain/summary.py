"""The one sentence that an explanation begins with."""

from heliostat.api.autoscaler.v1.autoscaler_pb2 import ExplainResponse
from heliostat.api.instances.v1.instances_pb2 import INSTANCE_STATE_RUNNING
from heliostat.explain.from_events import gone, instance_named
from heliostat.model.fleet import InstanceState
from heliostat.model.reason import Code, type_named
from heliostat.model.snapshot import Node, NodeStatus
from heliostat.wire.pod_states import held_up_state
from heliostat.wire.times import seconds


def of_type(answer: ExplainResponse, now_s: float) -> str:
    plan, name = answer.plan, type_named(answer.node_type)
    if plan.launches or plan.unmet:
        return f"{name} is needed for the pending work below"
    if any(seconds(each.retry_time) > now_s for each in answer.backoffs):
        return f"{name} is backed off after a failed launch, and other types take its work"
    if any(each.code == Code.UNDERSIZED and name in each.message for each in plan.notes):
        return (
            f"{name} came up smaller than the config says, so it is launched only for work that "
            "still fits it"
        )
    return f"{name} needs no more nodes than are running or on their way"


def of_instance(answer: ExplainResponse, node: Node | None) -> str:
    name = instance_named(answer)
    instance, has_instance = answer.instance, answer.HasField("instance")
    state = f"is {InstanceState(instance.state).name}" if has_instance else "is a Ray node"
    if instance.hindrance and instance.state < INSTANCE_STATE_RUNNING:
        state = f"is {held_up_state(instance.hindrance, instance.provider_detail)[0]}"
    if answer.plan.removals:
        verb = "would be" if answer.standing.HasField("hold") else "is being"
        return f"{name} {state}, and {verb} removed: {answer.plan.removals[0].reason.message}"
    if answer.plan.kept and not (has_instance and answer.drains):
        reason = answer.plan.kept[0].reason
        if answer.left_over_nodes and reason.code == Code.BUSY:
            return f"{name} {state}, and stays only for work that is left over from ended jobs"
        return f"{name} {state}, and stays: {reason.message}"
    if has_instance:
        return f"{name} {state}: {instance.reason.message}"
    if node and node.status is not NodeStatus.DEAD:
        return f"{name} is a Ray node that the provider does not list"
    return gone(answer)
