"""Make the records follow what the provider and Ray report."""

from collections.abc import Mapping

from heliostat.lifecycle.count_only_removal import call_off, sync_provider_choice
from heliostat.lifecycle.retirement import retire
from heliostat.lifecycle.sync_launches import match_launches
from heliostat.lifecycle.sync_provider import sync_provider
from heliostat.lifecycle.sync_ray import sync_ray
from heliostat.lifecycle.transaction import FleetUpdate, Transaction
from heliostat.lifecycle.undersized import forget_redeclared
from heliostat.model.fleet import AWAITING_A_HOST, Fleet
from heliostat.model.provider import Capabilities, Observation
from heliostat.model.snapshot import Snapshot
from heliostat.model.spec import ClusterSpec

# A failure that nothing has repeated for this long no longer says anything about a type.
FORGET_BACKOFF_S = 1800.0


def observe(
    fleet: Fleet,
    spec: ClusterSpec,
    capabilities: Capabilities,
    observation: Observation,
    snapshot: Snapshot | None,
    refusals: Mapping[str, str],
    now_s: float,
) -> FleetUpdate:
    """`refusals` is what the provider answered to the last change before `observation`."""
    transaction = Transaction(fleet, now_s)
    if spec.shrinks_blindly:
        sync_provider_choice(transaction, observation)
    sync_provider(transaction, observation, refusals)
    match_launches(transaction, spec, observation, refusals)
    if snapshot is not None and not snapshot.stale:
        sync_ray(transaction, spec, capabilities, observation, snapshot)
        if capabilities.remove:
            retire(transaction, spec, observation, snapshot)
    if spec.shrinks_blindly:
        call_off(transaction, observation, snapshot)
    forget_redeclared(transaction, spec)
    for name, backoff in list(transaction.backoffs.items()):
        # The machines of a group that is suspended end too, and that is no failure.
        is_wanted = name in spec.node_types and spec.node_types[name].max_workers
        is_old = now_s > backoff.retry_time_s + FORGET_BACKOFF_S
        # A fall-back that is under way needs to know which types it has tried.
        if not is_wanted or (is_old and not _any_awaits_a_host(transaction)):
            del transaction.backoffs[name]
    return transaction.finish()


def _any_awaits_a_host(transaction: Transaction) -> bool:
    return any(each.hindrance in AWAITING_A_HOST for each in transaction.instances.values())
