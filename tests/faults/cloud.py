"""The provider's side: the model's machines, and an operator that acts some time after a write."""

from dataclasses import replace

from heliostat.errors import StaleError, UnavailableError
from heliostat.model.provider import Change, GroupChange, Phase
from heliostat.providers import KUBERAY_PROVIDER

# KubeRay's default is ten minutes. This outlasts the longest time for which a seed stops Heliostat.
PROBE_FAILS_AFTER_S = 120


class Cloud:
    """As KubeRay, a deletion is only noted at first, and lost machines are replaced."""

    lag_s = 0.2

    def __init__(self, simulation, trace):
        self.outages = 0
        self.over_quota = set()
        """Types for which the operator is refused machines, after the write has succeeded."""
        self.doomed = {}
        """The write that asked for each deletion which has not begun."""
        self.before_write, self.after_write, self.before_delete = [], [], []
        self.model = simulation.provider
        self.has_operator = simulation.spec.provider_type == KUBERAY_PROVIDER
        self.model.replaces_lost = self.has_operator
        if self.has_operator:
            self.model.keep_drained_pods(PROBE_FAILS_AFTER_S)
        self._simulation = simulation
        self._trace = trace
        self._own_writes = 0
        self._notes = 0

    @property
    def version(self):
        return self.model.version, self._notes, len(self.over_quota)

    def observe(self):
        if self.outages:
            raise UnavailableError("the provider is down")
        return self.truth()

    def truth(self):
        seen = self.model.observe()
        if not self.has_operator:
            return seen
        machines = tuple(
            replace(each, phase=Phase.DELETING, revocable=True)
            if each.id in self.doomed and each.phase is not Phase.DELETING
            else each
            for each in seen.instances
        )
        return replace(
            seen,
            # What the operator does leaves the RayCluster's generation as it is.
            revision=str(int(seen.revision) - self._own_writes),
            instances=machines,
            delays=dict.fromkeys(sorted(self.over_quota), "exceeded quota"),
            refused=frozenset(self.over_quota),
        )

    def apply(self, write, groups):
        """`groups` is as much of the write as takes effect."""
        before = self.observe()
        if write.change.revision != before.revision:
            self._trace.note("provider write is stale", write.sender.name)
            raise StaleError("the provider has changed since it was observed")
        if self.model.has_started(write.change):
            self._trace.note("a cancellation is refused, since its machine has started")
            raise StaleError("a machine has started")
        self._trace.note("provider write takes effect", write.sender.name, groups)
        for call in self.before_write:
            call(write, groups)
        if self.has_operator:
            for group in groups.values():
                self._patch_pods(write, group)
                self._note(write, group)
            groups = {n: GroupChange(g.target, restart=g.restart) for n, g in groups.items()}
        for name, group in groups.items():
            for machine in () if self.model.supply(name).fails_deletions else group.remove:
                self._announce(machine, write)
        refusals = self._write(groups)
        for call in self.after_write:
            call(write, before)
        return refusals

    def hosts_with(self, machine_id):
        """The machines that a deletion of this one takes."""
        machine = self.model.machines.get(machine_id)
        if machine is None or machine.phase is Phase.DELETING:
            return []
        if not machine.replica_id:
            return [machine]
        return [m for m in self.model.machines.values() if m.replica_id == machine.replica_id]

    def _patch_pods(self, write, group):
        """Unlike a deletion, these take effect with the write."""
        machines = self.model.machines
        for machine in filter(None, map(machines.get, group.restart)):
            if machine.restarted_after != group.restart[machine.id]:
                for call in self.before_delete:
                    call(machine, write)
        for machine in filter(None, map(machines.get, group.unjoined)):
            for call in self.before_delete:
                call(machine, write)
            self.model.cancel(machine.id)

    def _note(self, write, group):
        for host in (host for each in group.keep for host in self.hosts_with(each)):
            if self.doomed.pop(host.id, None):
                self._trace.note("deletion taken back", host.id)
        for machine in group.remove:
            self.doomed |= {host.id: write for host in self.hosts_with(machine)}
            self._simulation.timeline.after(self.lag_s, self._operate, machine)
        self._notes += 1

    def _operate(self, machine_id):
        if machine_id not in self.doomed or not (hosts := self.hosts_with(machine_id)):
            return
        name = hosts[0].node_type
        if self.model.supply(name).fails_deletions:
            self._simulation.timeline.after(2, self._operate, machine_id)
            return
        self._announce(machine_id, self.doomed[machine_id])
        self._write({name: GroupChange(self.model.targets.get(name, 0), (machine_id,))})
        self._own_writes += 1

    def _announce(self, machine_id, write):
        for host in self.hosts_with(machine_id):
            for call in self.before_delete:
                call(host, write)

    def _write(self, groups):
        change = Change(self.model.observe().revision, groups)
        return self.model.apply(change, self._simulation.spec)
