"""A stand-in kubelet's part in resizing pods, in the words of Kubernetes 1.34's kubelet."""

from heliostat.config.kuberay.quantity import parse_quantity
from tests.kubernetes.kubelets import MarkingKubelet, now, pod_path


class ResizingKubelet(MarkingKubelet):
    """It reports the resources of each pod's Ray container, and answers when its spec changes."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.cpus, self.cpus_in_use = 64, 0
        """The Kubernetes node's, and those that its other pods have requested."""
        self.stuck_with = None
        """A type, a reason and a message: the condition with which every resize is answered."""

    def _tend(self, api, pod):
        super()._tend(api, pod)
        status, ray = pod["status"], pod["spec"]["containers"][0]
        if status["phase"] != "Running":
            return
        statuses = [dict(each) for each in status["containerStatuses"]]
        own = next(each for each in statuses if each["name"] == ray["name"])
        is_asked = own.get("resources") not in (None, ray["resources"])
        answer = is_asked and (self.stuck_with or self._without_room(ray["resources"]))
        before = [each for each in status["conditions"] if each["type"].startswith("PodResize")]
        conditions = [each for each in status["conditions"] if each not in before]
        if not answer:
            own["resources"] = ray["resources"]
        elif before and before[0].get("message") == answer[2]:
            return
        else:
            said = dict(zip(("type", "reason", "message"), answer, strict=True))
            conditions.append(said | {"status": "True", "lastTransitionTime": now()})
        changes = {"containerStatuses": statuses, "conditions": conditions}
        if status != status | changes:
            metadata = {"resourceVersion": pod["metadata"]["resourceVersion"]}
            api.request("PATCH", pod_path(pod, "status"), {"metadata": metadata, "status": changes})

    def _without_room(self, resources):
        requested = int(parse_quantity(resources["requests"]["cpu"]) * 1000)
        used, capacity = int(self.cpus_in_use * 1000), int(self.cpus * 1000)
        if requested > capacity:
            lack = f"capacity: cpu, requested: {requested}, capacity: {capacity}"
            return "PodResizePending", "Infeasible", f"Node didn't have enough {lack}"
        if requested + used > capacity:
            lack = f"resource: cpu, requested: {requested}, used: {used}, capacity: {capacity}"
            return "PodResizePending", "Deferred", f"Node didn't have enough {lack}"
        return None
