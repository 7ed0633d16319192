"""Narrows a reconcile pass to the instances about which there may be something to do.

In a large cluster nearly every instance is settled, and neither the provider nor Ray has news of
it. A pass skips those, and only counts them.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from heliostat.model.changes import changed_keys
from heliostat.model.fleet import Fleet, Instance, InstanceState, InstanceTable
from heliostat.model.provider import Observation, ObservedInstance, Phase
from heliostat.model.snapshot import WORKING, Node, NodeList


@dataclass(frozen=True, slots=True)
class WorkQueue:
    listed: tuple[ObservedInstance, ...] = ()
    """What the provider last reported, and `machines` is the same by id."""
    machines: Mapping[str, ObservedInstance] = field(default_factory=dict)
    nodes: NodeList = field(default_factory=NodeList)
    """From the last fresh snapshot."""
    ids: tuple[str, ...] = ()
    """The instances to look at, besides the unsettled ones."""

    def with_news(self, fleet: Fleet, observation: Observation, nodes: NodeList) -> "WorkQueue":
        """Add the instances whose machine or node has changed. A change of load is no news."""
        machines, news = self.machines, []
        if observation.instances != self.listed:
            machines = {machine.id: machine for machine in observation.instances}
            changed = changed_keys(self.machines, machines)
            news = [each for each in changed if machines.get(each) != self.machines.get(each)]
        news += [
            each
            for each in nodes.instances_changed_since(self.nodes)
            if each in machines
            if not is_in_step(fleet.instances.get(each), nodes.by_instance.get(each))
        ]
        return WorkQueue(observation.instances, machines, nodes, (*self.ids, *news))

    def narrow(self, fleet: Fleet, observation: Observation) -> tuple[list[str], Observation]:
        """The ids to look at, and `observation` with only their machines. Replicas stay whole."""
        instances, machines = fleet.instances, self.machines
        ids = dict.fromkeys([*instances.unsettled, *self.ids])
        records = (each for key in ids for each in (instances.get(key), machines.get(key)) if each)
        for replica in sorted({(r.node_type, r.replica_id) for r in records if r.replica_id}):
            ids.update(dict.fromkeys(host.id for host in instances.hosts_of(replica)))
        listed = tuple(machines[each] for each in ids if each in machines)
        return list(ids), replace(observation, instances=listed)

    def after_pass(self, fleet: Fleet, looked_at: Iterable[ObservedInstance]) -> "WorkQueue":
        """Keep watching the instances that the next pass cannot simply count."""

        def needs_watching(machine: ObservedInstance) -> bool:
            instance, backoff = fleet.instances[machine.id], fleet.backoffs.get(machine.node_type)
            return (
                machine.phase is not Phase.UP
                or not machine.in_target
                or not is_in_step(instance, self.nodes.by_instance.get(machine.id))
                # Once it has run for a while, it ends its type's back-off.
                or (backoff is not None and instance.create_time_s > backoff.fail_time_s)
            )

        return replace(self, ids=tuple(each.id for each in looked_at if needs_watching(each)))


def is_in_step(instance: Instance | None, node: Node | None) -> bool:
    """The instance is settled, and Ray agrees with its record."""
    return (
        instance is not None
        and node is not None
        and instance.node_id == node.id
        and node.status in WORKING
        and instance.is_settled
        and not node.is_head
    )


def skipped(instances: InstanceTable, looked_at: Iterable[Instance]) -> Counter[str]:
    """By node type: the running workers that are not among `looked_at`."""
    running = InstanceState.RUNNING
    seen = Counter([i.node_type for i in looked_at if i.state is running and not i.is_head])
    return instances.workers({running}) - seen
