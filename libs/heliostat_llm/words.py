"""What the command line and the web page say of the data in `summary.py`."""

from collections.abc import Mapping, Sequence
from typing import Any

from heliostat.model.reason import counted

_UNKNOWN_NAMED = 3


def total_need(report: Mapping[str, Any]) -> str:
    amounts = {"GPU": (report["known_gpus_at_min"], report["known_gpus_at_max"])}
    amounts |= {k: (v["at_min"], v["at_max"]) for k, v in report["other_accelerators"].items()}
    varies = any(low != high for low, high in amounts.values())
    scope = "From minimum to maximum replicas, the" if varies else "The"
    return f"{scope} deployments need {need(amounts, report['unknown'])}."


def brief_need(report: Mapping[str, Any]) -> str:
    """The same, with a count in place of many names."""
    unknown = report["unknown"]
    few = unknown if len(unknown) <= _UNKNOWN_NAMED else [counted(len(unknown), "deployment")]
    return total_need({**report, "unknown": few})


def left_out(cluster: str, error: Exception) -> str:
    return f"a deployment of {cluster} is left out: {error}"


def need(amounts: Mapping[str, tuple[float, float]], unknown: Sequence[str]) -> str:
    """For example `at least 1 to 4 GPUs, plus an unknown number for chat/Engine`."""
    known = " and ".join(
        f"{_span(low, high, ' to ')} {name}{'s' * (name.isupper() and (low, high) != (1, 1))}"
        for name, (low, high) in amounts.items()
        if high
    )
    if not unknown:
        return known or "no GPU"
    if known:
        return f"at least {known}, plus an unknown number for {', '.join(unknown)}"
    return f"an unknown number of GPUs or other accelerators for {', '.join(unknown)}"


def replica_span(deployment: Mapping[str, Any]) -> str:
    return _span(deployment["min_replicas"], deployment["max_replicas"])


def gpu_cells(deployment: Mapping[str, Any]) -> list[str]:
    each = deployment["gpus_per_replica"]
    return [
        deployment["gpu_type"] or ("-" if each == 0 else "unspecified"),
        figure(each),
        _span(deployment["gpus_at_min"], deployment["gpus_at_max"]),
    ]


def _span(low: float | None, high: float | None, between: str = "-") -> str:
    return figure(low) if low == high else f"{figure(low)}{between}{figure(high)}"


def figure(value: float | None) -> str:
    return "unknown" if value is None else f"{value:,}"
