"""The model provider behind Ray's `ICloudInstanceProvider`.

As under KubeRay, a machine is listed from when it is asked for until its deletion begins. Every
call takes effect at once, which is the best case for Ray's limit on concurrent launches.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from ray.autoscaler.v2.instance_manager.node_provider import CloudInstance, LaunchNodeError
from ray.core.generated.instance_manager_pb2 import NodeKind

from heliostat.model.provider import Change, GroupChange, Phase
from heliostat_sim.engine import Simulation


class ModelCloud:
    def __init__(self, simulation: Simulation) -> None:
        self._simulation = simulation
        self._errors: list[Any] = []

    def get_non_terminated(self) -> dict[str, Any]:
        return {
            each.id: CloudInstance(
                each.id,
                each.node_type,
                NodeKind.HEAD if each.is_head else NodeKind.WORKER,
                is_running=each.phase is Phase.UP,
            )
            for each in self._simulation.provider.observe().instances
            if each.phase is not Phase.DELETING
        }

    def launch(self, shape: Mapping[str, int], request_id: str) -> None:
        simulation = self._simulation
        targets = simulation.provider.observe().targets
        wanted = {name: targets.get(name, 0) + count for name, count in shape.items()}
        refusals = self._apply({name: GroupChange(target) for name, target in wanted.items()})
        targets, now_ns = simulation.provider.observe().targets, int(simulation.now_s * 1e9)
        self._errors += [
            LaunchNodeError(name, wanted[name] - targets[name], request_id, now_ns, cause)
            for name, cause in refusals.items()
        ]

    def terminate(self, ids: Sequence[str], request_id: str) -> None:
        listed, leaving = self.get_non_terminated(), defaultdict(list)
        for each in filter(listed.__contains__, ids):
            leaving[listed[each].node_type].append(each)
        targets = self._simulation.provider.observe().targets
        self._apply(
            {name: GroupChange(targets[name] - len(x), tuple(x)) for name, x in leaving.items()}
        )

    def poll_errors(self) -> list[Any]:
        errors, self._errors = self._errors, []
        return errors

    def _apply(self, groups: Mapping[str, GroupChange]) -> Mapping[str, str]:
        provider = self._simulation.provider
        return provider.apply(Change(provider.observe().revision, groups), self._simulation.spec)
