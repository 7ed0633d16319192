"""What one plan by itself can say of savings: that the running work would fit on less."""

from dataclasses import replace

from heliostat.model.cluster_view import ClusterView
from heliostat.model.fleet import Fleet
from heliostat.model.plan import Plan
from heliostat.model.reason import Code, Reason
from heliostat.model.snapshot import Snapshot
from heliostat.model.spec import ClusterSpec
from heliostat.planner.explain.holders import money
from heliostat.savings.advise import advise
from heliostat.savings.fewer_nodes import fewer_nodes
from heliostat.savings.inputs import SavingsInputs
from heliostat.savings.node_shape import cheaper_node_type
from heliostat.savings.saving import Saving


def with_layout_notes(
    plan: Plan, spec: ClusterSpec, fleet: Fleet, snapshot: Snapshot, now_s: float
) -> Plan:
    inputs = SavingsInputs(ClusterView(spec, fleet, snapshot), plan, now_s)
    notes = map(_note, advise(inputs, (fewer_nodes, cheaper_node_type)))
    return replace(plan, notes=(*plan.notes, *notes))


def _note(saving: Saving) -> Reason:
    amount, summary = saving.money, saving.summary
    return Reason(
        Code.UNDERUSED,
        f"{summary[0].lower()}{summary[1:]}, which would save "
        f"{money(amount.per_hour, estimated=amount.estimated)} an hour, or "
        f"{money(amount.per_month)} a month; if this lasts and the work can be moved, "
        "`heliostat savings` says what to do",
    )
