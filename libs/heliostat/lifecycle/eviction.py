"""The timers of `over_maximum_deadline_s`, after which a node is deleted with its work.

The planner chooses which nodes are evicted. This module records since when each running worker has
been beyond a maximum, and deletes an evicted node at its deadline unless the maximum was raised.
"""

from collections import Counter

from heliostat.lifecycle.transaction import Transaction
from heliostat.model.fleet import STAYING, Drain, InstanceState
from heliostat.model.spec import ClusterSpec

_EVICTING = (InstanceState.DRAINING, InstanceState.DELETING)


def sync_evictions(transaction: Transaction, spec: ClusterSpec) -> None:
    instances, now_s = transaction.instances, transaction.now_s
    if spec.policy.over_maximum_deadline_s is None:
        for instance in transaction.active():
            transaction.update(instance, surplus_time_s=None)
        return
    workers = [i for i in transaction.active() if not i.is_head and spec.manages(i.node_type)]
    evicted = {i.replica: i for i in workers if i.drain is Drain.EVICT and i.state in _EVICTING}
    # A drain that failed can leave some hosts of an evicted replica running.
    left = Counter(i.node_type for i in workers if i.replica in evicted and i.state in STAYING)
    staying = spec.managed(instances.workers(STAYING)) - left
    # Hosts that have yet to join are no cause to end work.
    running = spec.managed(instances.workers({InstanceState.RUNNING})) - left
    over = {name for name in running if spec.is_over_maximum(running, name)}
    if over:
        workers = [i for i in instances.values() if not i.is_head and spec.manages(i.node_type)]
    for instance in workers:
        name = instance.node_type
        if instance.replica not in evicted:
            if instance.state is InstanceState.RUNNING:
                since_s = now_s if instance.surplus_time_s is None else instance.surplus_time_s
                transaction.update(instance, surplus_time_s=since_s if name in over else None)
            continue
        must_go = spec.is_over_maximum(staying, name, extra=spec.hosts_per_replica(name))
        if instance.state is InstanceState.DRAINING and instance.drain is Drain.EVICT:
            if not must_go:
                transaction.update(instance, drain=Drain.GRACEFUL, evict_time_s=None)
            elif now_s >= instance.eviction_due_s(spec.policy):
                transaction.move(instance, InstanceState.DELETING, instance.reason)
        elif instance.state is InstanceState.RUNNING and must_go and not instance.is_held(now_s):
            reason = evicted[instance.replica].reason
            transaction.move(instance, InstanceState.DRAIN_REQUESTED, reason, drain=Drain.EVICT)
