"""Savings as messages."""

from collections.abc import Sequence

from heliostat.api.autoscaler.v1 import savings_pb2
from heliostat.savings.saving import Saving

MAX_SAVINGS = 100
MAX_INSTANCE_IDS = 100


def write_savings(savings: Sequence[Saving]) -> savings_pb2.ListSavingsResponse:
    return savings_pb2.ListSavingsResponse(
        savings=map(_write_saving, savings[:MAX_SAVINGS]),
        omitted=len(savings[MAX_SAVINGS:]),
        per_month=round(sum(each.money.per_month for each in savings), 6),
        estimated=any(each.money.estimated for each in savings),
    )


def _write_saving(saving: Saving) -> savings_pb2.Saving:
    money = saving.money
    return savings_pb2.Saving(
        kind=saving.kind,
        summary=saving.summary,
        per_hour=round(money.per_hour, 6),
        per_month=round(money.per_month, 6),
        estimated=money.estimated,
        evidence=saving.evidence,
        steps=[savings_pb2.SavingStep(**each._asdict()) for each in saving.steps],
        node_types=sorted(money.node_types),
        instance_ids=money.instance_ids[:MAX_INSTANCE_IDS],
        instance_count=len(money.instance_ids),
    )
