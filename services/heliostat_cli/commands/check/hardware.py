"""What `check` says of each node type's hardware and price, and of where both came from."""

from collections.abc import Iterator
from typing import Any

from rich.console import RenderableType

from heliostat.config.diagnostics import Diagnostic, DiagnosticCode
from heliostat.config.unsized import is_unsized
from heliostat.model import rate_card
from heliostat.model.price_doubts import spot_preferred, unpriced_differences
from heliostat.model.prices import Prices, accelerators_of, is_spot, prices_of
from heliostat.model.resources import UNIT
from heliostat.model.spec import ClusterSpec, NodeType
from heliostat_cli.render.reports import table

_PRICE_SOURCES = {
    "prices": "the policy's prices",
    "rates": "the policy's rates",
    "rate_card": f"the rate card of {rate_card.DATE} (USD)",
    None: "its size is not known",
}


def price_notes(spec: ClusterSpec) -> Iterator[Diagnostic]:
    for name, message in unpriced_differences(spec):
        yield Diagnostic(DiagnosticCode.UNPRICED, message, group=name)
    if pair := spot_preferred(spec):
        spot, other = pair
        message = (
            f"node type {spot!r} is spot and estimated at {spec.policy.rates.spot_saving:.0%} "
            f"off, so it is preferred to on-demand types such as {other!r}. The cloud can take "
            f"spot nodes back; to prefer {other!r}, give it a higher `priority`"
        )
        yield Diagnostic(DiagnosticCode.SPOT_PREFERRED, message, group=spot)


def hardware_data(node_type: NodeType, prices: Prices) -> dict[str, Any]:
    hardware, accelerators = node_type.hardware, accelerators_of(node_type)
    source = _price_source(node_type, prices)
    names = {**node_type.resources, **node_type.sources}
    return {
        "price_per_hour": source and round(prices.per_host[node_type.name], 6),
        "price_source": source,
        "hardware": {
            "instance_type": hardware.instance_type or None,
            "cpus": hardware.cpus or None,
            "memory_gib": hardware.memory_gib or None,
            "accelerators": accelerators.amount,
            "accelerator_models": list(accelerators.models) if accelerators.amount else [],
            "spot": is_spot(node_type),
            "read_from": list(hardware.origins),
            "not_priced": list(hardware.unread),
        },
        "resource_sources": {name: str(node_type.source_of(name)) for name in names},
    }


def hardware_view(spec: ClusterSpec) -> RenderableType:
    prices, rows = prices_of(spec), []
    for name, node_type in spec.node_types.items():
        source = _price_source(node_type, prices)
        price = f"{prices.per_host[name]:,.4f}".removesuffix("0").removesuffix("0")
        origins = ", ".join(node_type.hardware.origins) or "its resources"
        what = _in_words(node_type, prices)
        rows.append([name, what, origins, price if source else "-", _PRICE_SOURCES[source]])
    return table(["Node type", "Hardware", "Read from", ">An hour", "Price from"], rows)


def _price_source(node_type: NodeType, prices: Prices) -> str | None:
    if node_type.price_per_hour is not None:
        return "prices"
    if is_unsized(node_type):
        return None
    return "rate_card" if prices.rates == rate_card.Rates() else "rates"


def _in_words(node_type: NodeType, prices: Prices) -> str:
    hardware, accelerators = node_type.hardware, accelerators_of(node_type)
    cpus = hardware.cpus or node_type.resources.get("CPU", 0) / UNIT
    parts = [f"{round(cpus, 2):g} CPUs"] if cpus else []
    parts += [f"{round(hardware.memory_gib, 2):g} GiB"] if hardware.memory_gib else []
    if accelerators.amount:
        models = " or ".join(accelerators.models) or "accelerator of unknown model"
        has_no_rate = bool(accelerators.models) and accelerators.rate(prices.rates) is None
        parts.append(f"{round(accelerators.amount, 2):g} x {models}{' (no rate)' * has_no_rate}")
    parts += ["spot"] if is_spot(node_type) else []
    machine = f" ({hardware.instance_type})" if hardware.instance_type else ""
    return (", ".join(parts) or "not known") + machine
