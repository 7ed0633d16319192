"""The cost report's JSON form."""

from typing import Any

from heliostat.api.telemetry.v1 import cost_pb2
from heliostat.cost.accounts import Activity
from heliostat.wire.times import seconds
from heliostat.words.cost import length_s
from heliostat_cli.render import reports


def cost_data(answer: cost_pb2.GetCostResponse) -> dict[str, Any]:
    """The message, with each activity also in the words of the CSV and the metrics."""
    data = reports.as_data(answer)
    for entry, shown in zip(answer.entries, data["entries"], strict=True):
        shown |= {"state": Activity(entry.activity).state, "cause": Activity(entry.activity).cause}
    if length_s(answer.range) - seconds(answer.unrecorded) < 1e-3:
        data |= dict.fromkeys(("node_hours", "cost", "estimated_cost", "prorated_cost"))
        data |= dict.fromkeys(("sampled_cost", "unattributed_cost"))
    return data | {"unrecorded_hours": seconds(answer.unrecorded) / 3600}
