"""`heliostat llm report` and `fit` for people, from their JSON forms."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.console import Group, RenderableType

from heliostat.model.resources import describe
from heliostat_cli.render.reports import line, table
from heliostat_llm.bundles import shape_of
from heliostat_llm.words import figure, gpu_cells, need, replica_span, total_need

_MAX_ROWS = 20
_TITLES = {
    "minimum": "At minimum replicas",
    "maximum": "At maximum replicas",
    "upgrade": "During an upgrade",
}


def report_view(report: Mapping[str, Any]) -> RenderableType:
    return Group(*_report(report), *_remarks("Warning: ", "yellow", report["warnings"]))


def _report(report: Mapping[str, Any]) -> Iterator[RenderableType]:
    names, gpus = ["Application", "Deployment"], ["GPU type", ">GPUs each", ">GPUs"]
    if report["models"]:
        headings = [*names, "Architecture", ">Replicas", ">TP", ">PP", *gpus, "LoRA adapters"]
        yield table(headings, map(_row, report["models"]))
        yield ""
    if others := report["other_deployments"]:
        yield table([*names, ">Replicas", "Each replica reserves", *gpus], map(_other_row, others))
        yield ""
    yield line(total_need(report))
    if report["models"]:
        yield ""
        yield table(["Usage tag", "Value"], report["tags"].items())


def fit_view(fit: Mapping[str, Any]) -> RenderableType:
    verdict = ("The deployments fit", "bold green") if fit["fits"] else ("No fit", "bold red")
    if fit["fits"] and fit["unknown"]:
        verdict = (f"Unknown: it fits only if {_all_of(fit['unproven'])}", "bold yellow")
    elif fit["unproven"]:
        verdict = (f"It fits, if {_all_of(fit['unproven'])}", "bold yellow")
    return Group(
        line(verdict, f" (gates: {', '.join(fit['gates'])})."),
        *(part for name, case in fit["cases"].items() for part in _case(name, case)),
        *_remarks("Assumed: ", "", fit["assumptions"]),
        *_remarks("Warning: ", "yellow", fit["warnings"]),
    )


def _case(name: str, case: Mapping[str, Any]) -> Iterator[RenderableType]:
    verdict = ("fits", "green") if case["fits"] else ("does not fit", "red")
    if case["fits"] and case["unknown"]:
        verdict = ("unknown, though what the file states fits", "yellow")
    elif case["unproven"]:
        verdict = (f"fits, if {_all_of(case['unproven'])}", "yellow")
    cost = ""
    if case["price_per_hour"] is not None:
        basis = ", with estimated prices" if case["prices_estimated"] else ""
        verb = "costs" if case["fits"] else "would cost"
        least = "at least " * bool(case["unknown"])
        cost = f"{',' * bool(least)} and {verb} {least}{case['price_per_hour']:,.2f} an hour{basis}"
    yield ""
    amounts = {"GPU": case["known_gpus"], **case["other_accelerators"]}
    gpus = need({key: (each, each) for key, each in amounts.items()}, case["unknown"])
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
        replica_span(model) + gangs,
        str(model["tensor_parallel_size"]),
        str(model["pipeline_parallel_size"]),
        *gpu_cells(model),
        figure(model["lora_adapters"]) if model["uses_lora"] else "-",
    ]


def _other_row(other: Mapping[str, Any]) -> list[str]:
    shapes = Counter(map(shape_of, other["bundles"] or ()))
    reserved = ", ".join(f"{n} x " * (n > 1) + describe(shape) for shape, n in shapes.items())
    if reserved and other["gpus_per_replica"] is None:
        reserved = f"at least {reserved}"
    replicas = replica_span(other)
    names = other["application"], other["deployment"]
    return [*names, replicas, reserved or "unknown", *gpu_cells(other)]


def _remarks(label: str, style: str, sentences: Sequence[str]) -> Iterator[RenderableType]:
    if sentences:
        yield ""
    yield from (line((label, style), each) for each in sentences)
