"""`heliostat llm report` and `fit` for people, from their JSON forms."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.console import Group, RenderableType

from heliostat_cli.render.reports import line, table

_MAX_ROWS = 20
_TITLES = {
    "minimum": "At minimum replicas",
    "maximum": "At maximum replicas",
    "upgrade": "During an upgrade",
}


def report_view(report: Mapping[str, Any]) -> RenderableType:
    headings = ["Application", "Deployment", "Architecture", ">Replicas", ">TP", ">PP", "GPU type"]
    return Group(
        table([*headings, ">GPUs each", ">GPUs", "LoRA adapters"], map(_row, report["models"])),
        "",
        line(
            f"The models need {_figure(report['gpus_at_min'])} GPUs at minimum replicas "
            f"and {_figure(report['gpus_at_max'])} at maximum."
        ),
        "",
        table(["Usage tag", "Value"], report["tags"].items()),
        *_remarks("Warning: ", "yellow", report["warnings"]),
    )


def fit_view(fit: Mapping[str, Any]) -> RenderableType:
    verdict = ("The models fit", "bold green") if fit["fits"] else ("No fit", "bold red")
    if fit["unproven"]:
        verdict = (f"It fits, if {_all_of(fit['unproven'])}", "bold yellow")
    return Group(
        line(verdict, f" (gates: {', '.join(fit['gates'])})."),
        *(part for name, case in fit["cases"].items() for part in _case(name, case)),
        *_remarks("Assumed: ", "", fit["assumptions"]),
        *_remarks("Warning: ", "yellow", fit["warnings"]),
    )


def _case(name: str, case: Mapping[str, Any]) -> Iterator[RenderableType]:
    verdict = ("fits", "green") if case["fits"] else ("does not fit", "red")
    if case["unproven"]:
        verdict = (f"fits, if {_all_of(case['unproven'])}", "yellow")
    cost = ""
    if case["price_per_hour"] is not None:
        basis = ", with estimated prices" if case["prices_estimated"] else ""
        verb = "costs" if case["fits"] else "would cost"
        cost = f" and {verb} {case['price_per_hour']:,.2f} an hour{basis}"
    yield ""
    gpus = f"{_figure(case['gpus'])} GPU{'s' * (case['gpus'] != 1)}"
    yield line((f"{_TITLES[name]}: ", "bold"), verdict, f". It takes {gpus}{cost}.")
    for blocker in case["blockers"]:
        yield line(("In the way: ", "red"), blocker["message"])
    if case["price_per_hour"] is None:
        return
    rows = [
        [
            f"{each['count']:,}",
            each["node_type"] + " (head)" * each["head"],
            ", ".join(f"{count} x {held}" for held, count in each["bundles"].items()) or "-",
        ]
        for each in case["placements"]
    ]
    yield table([">Nodes", "Node type", "Bundles on each"], rows[:_MAX_ROWS])
    if len(rows) > _MAX_ROWS:
        yield line(f"... and {len(rows) - _MAX_ROWS:,} more rows; --output json has them all")


def _all_of(conditions: Sequence[str]) -> str:
    return ", and if ".join(conditions)


def _row(model: Mapping[str, Any]) -> list[str]:
    gangs = f" in gangs of {model['gang_size']}" if model["gang_size"] else ""
    return [
        model["application"],
        model["deployment"],
        model["architecture"] or "unknown",
        _span(model["min_replicas"], model["max_replicas"]) + gangs,
        str(model["tensor_parallel_size"]),
        str(model["pipeline_parallel_size"]),
        model["gpu_type"] or "unspecified",
        _figure(model["gpus_per_replica"]),
        _span(model["gpus_at_min"], model["gpus_at_max"]),
        _figure(model["lora_adapters"]) if model["uses_lora"] else "-",
    ]


def _remarks(label: str, style: str, sentences: Sequence[str]) -> Iterator[RenderableType]:
    if sentences:
        yield ""
    yield from (line((label, style), each) for each in sentences)


def _span(low: float | None, high: float | None) -> str:
    return _figure(low) if low == high else f"{_figure(low)}-{_figure(high)}"


def _figure(value: float | None) -> str:
    return "unknown" if value is None else f"{value:,}"
