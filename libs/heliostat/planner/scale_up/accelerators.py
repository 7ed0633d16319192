"""Decides when accelerator nodes may be bought for work that needs no accelerator.

They are bought at once only if the work can never run otherwise. Work that merely waits at the
maximum of the plain node types gets them after `accelerator_wait_s` in which its backlog has not
shrunk. Prices make no difference.

`request_resources` beyond the plain types' maximums gets them at once, unless `accelerator_wait_s`
is null. Spare capacity and replacements never get them.
"""

import math
from dataclasses import replace

from heliostat.model.demand import Bundle, DemandKey, PlacementGroup
from heliostat.model.plan import DemandKind
from heliostat.planner.demand.tiers import Tier
from heliostat.planner.disruption.budget import Removals
from heliostat.planner.inputs import PlanInputs
from heliostat.planner.supply.group_too_large import MostThatFits, needs_of


def may_use_accelerators(tier: Tier, removals: Removals) -> set[DemandKey]:
    """`tier` has only the demand for which the plain node types have no room."""
    inputs = removals.inputs
    capacity = inputs.capacity
    plain, others = capacity.plain_types, capacity.accelerator_types
    if not (plain and others):
        return set()

    def is_spared(bundle: Bundle) -> bool:
        return capacity.is_plain_work(bundle) and not others.isdisjoint(capacity.per_host(bundle))

    most, too_large = MostThatFits(inputs.capacity, removals.count, plain), {}

    def never_fits(gang: PlacementGroup) -> bool:
        if (key := (gang.strategy, gang.bundles)) not in too_large:
            spared = tuple(filter(is_spared, needs_of(gang).elements()))
            too_large[key] = bool(spared) and any(most.excesses(replace(gang, bundles=spared)))
        return too_large[key]

    requests = (bundle for bundle, copies in tier.demand.requests if copies)
    allowed: set[DemandKey] = {
        each for each in requests if has_waited(inputs, tier, each) and is_spared(each)
    }
    for gang in (each for each in tier.demand.gangs if each.bundles):
        if any(map(is_spared, set(gang.bundles))) and (
            has_waited(inputs, tier, gang.id) or never_fits(gang)
        ):
            allowed.add(gang.id)
    return allowed


def has_waited(inputs: PlanInputs, tier: Tier, key: DemandKey) -> bool:
    wait_s = inputs.spec.policy.accelerator_wait_s
    if tier.kind not in (DemandKind.REQUEST, DemandKind.FLOOR):
        return False
    # `request_resources` counts whole nodes, so no end of other work would make room for it.
    if inputs.is_one_shot or not wait_s or tier.kind is DemandKind.FLOOR:
        return wait_s < math.inf
    backlog = inputs.memory.backlogs.get(key)
    return backlog is not None and backlog.is_stuck(wait_s)
