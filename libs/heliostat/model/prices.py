"""What each node type costs an hour: the policy's price, or else an estimate from its hardware."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from heliostat.model.accelerators import NEURON_CORES, model_in
from heliostat.model.rate_card import PER_ACCELERATOR, UNKNOWN, Rates
from heliostat.model.resize import growth
from heliostat.model.resources import (
    ACCELERATOR_LABEL,
    ACCELERATOR_PREFIX,
    DEVICE_RESOURCES,
    UNIT,
    Resources,
    accelerator_types,
    is_rays_own,
)
from heliostat.model.spec import ClusterSpec, NodeType, Source

# For each custom resource, whatever its amount, so that a plainer type wins over a special one.
CPUS_PER_CUSTOM_RESOURCE = 0.05
# A host whose memory is not known is priced as a general-purpose one.
USUAL_GIB_PER_CPU = 4
# An unknown accelerator costs this many times the cluster's most expensive known one, or more.
ABOVE_KNOWN = 1.05
# Forgives rounding when prices are added up against a cap.
PRICE_SLACK = 1e-9
# A node costs far more than another if it costs this many times as much.
FAR_MORE = 2.0
# Given prices that are all this many times their estimates are probably in another currency.
OTHER_CURRENCY = 10

_MARKET_LABEL = "ray.io/market-type"


@dataclass(frozen=True, slots=True)
class Prices:
    per_host: Mapping[str, float]
    estimated: frozenset[str]
    """The types that may be launched and have no price in the policy."""
    rates: Rates
    unknown_rate: float
    resizable: Mapping[str, NodeType] = field(default_factory=dict)
    """The types whose price is estimated from their size, and whose nodes can grow in place."""

    def of(self, node_type: str, resources: Resources) -> float:
        """`resources` is only used for a type that can grow, or that the config does not have."""
        if node_type in self.resizable:
            return estimate(
                _grown(self.resizable[node_type], resources), self.rates, self.unknown_rate
            )
        if (known := self.per_host.get(node_type)) is not None:
            return known
        return estimate(NodeType(node_type, resources, 0), self.rates, self.unknown_rate)


class Accelerators(NamedTuple):
    """Those of one host."""

    amount: float
    models: tuple[str, ...]
    """It has one of these. There are none if it could have any."""

    def rate(self, rates: Rates) -> float | None:
        """That of the most expensive model. None if any of them has no rate."""
        known = [rate for each in self.models if (rate := rates.of_accelerator(each)) is not None]
        return max(known) if known and len(known) == len(self.models) else None


def rates_of(spec: ClusterSpec) -> Rates:
    """The cluster's own rates over its hub's. A spot discount holds in any currency."""
    own = spec.policy.rates
    if spec.hub_defaults is None:
        return own
    hub = spec.hub_defaults.rates
    if own.multiplier is not None or differs_in_currency_from_hub(spec):
        hub = Rates(spot_discount=hub.spot_discount)
    return own.over(hub)


def differs_in_currency_from_hub(spec: ClusterSpec) -> bool:
    """The policy's `prices` are all far above what the hub's rates give, or all far below."""
    if spec.hub_defaults is None or (hub := spec.hub_defaults.rates).is_the_card:
        return False
    rates = spec.policy.rates.over(hub)
    pairs = [
        (each.price_per_hour, estimate(each, rates, rates.of_accelerator(UNKNOWN) or 0.0))
        for each in spec.node_types.values()
        if each.price_per_hour
    ]
    return bool(pairs) and (
        all(price > OTHER_CURRENCY * guess for price, guess in pairs)
        or all(guess > OTHER_CURRENCY * price for price, guess in pairs)
    )


def prices_of(spec: ClusterSpec) -> Prices:
    rates = rates_of(spec)
    unknown_rate = _unknown_rate(spec, rates)
    per_host = {
        name: estimate(each, rates, unknown_rate)
        if each.price_per_hour is None
        else each.price_per_hour
        for name, each in spec.node_types.items()
    }
    workers = (name for name, each in spec.node_types.items() if each.max_workers)
    resizable = {k: x for k, x in spec.node_types.items() if x.resize and spec.is_estimated(k)}
    estimated = frozenset(filter(spec.is_estimated, workers))
    return Prices(per_host, estimated, rates, unknown_rate, resizable)


def _grown(node_type: NodeType, size: Resources) -> NodeType:
    """With the hardware that one of its nodes takes, if that node has grown to `size`."""
    more, hardware = growth(node_type.resources, size), node_type.hardware
    most_memory = node_type.resize.largest["memory"] if node_type.resize else 0
    # Until a pod with no memory limit is resized, its node reports the memory of its whole machine.
    if "CPU" not in more and size.get("memory", 0) > most_memory:
        return node_type

    def paid_for(amount: float, name: str, unit: int) -> float:
        if name not in more:
            return amount
        # A pod's share of a known machine can include CPUs and memory that it has not asked for.
        return (
            max(amount, size[name] / unit) if hardware.instance_type else amount + more[name] / unit
        )

    cpus = paid_for(hardware.cpus, "CPU", UNIT)
    memory_gib = paid_for(hardware.memory_gib, "memory", UNIT * 2**30)
    return replace(node_type, hardware=replace(hardware, cpus=cpus, memory_gib=memory_gib))


def estimate(node_type: NodeType, rates: Rates, unknown_rate: float) -> float:
    cpus, memory, accelerators = _hardware_prices(node_type, rates, unknown_rate)
    custom = rates.of_host(CPUS_PER_CUSTOM_RESOURCE, 0) * sum(map(_is_custom, node_type.resources))
    price = cpus + memory + accelerators + custom
    price *= 1 - rates.spot_saving if is_spot(node_type) else 1
    # Packing divides by prices, and a rate such as 1e-300 would overflow there.
    return price if price >= PRICE_SLACK else 0.0


def host_and_accelerator_prices(
    node_type: NodeType, reported: Resources, prices: Prices
) -> tuple[float, float, float]:
    """The list prices of a node's CPUs, its memory and its accelerators.

    `reported` is what the node reports, which can be more than the config says.
    """
    resources = {**node_type.resources, **{k: n for k, n in reported.items() if k != "memory"}}
    node_type = replace(node_type, resources=resources)
    return _hardware_prices(node_type, prices.rates, prices.unknown_rate)


def _hardware_prices(
    node_type: NodeType, rates: Rates, unknown_rate: float
) -> tuple[float, float, float]:
    hardware, resources = node_type.hardware, node_type.resources
    cpus = hardware.cpus or resources.get("CPU", 0) / UNIT or 1
    memory_gib = hardware.memory_gib or cpus * USUAL_GIB_PER_CPU
    # A node reports the memory of its whole machine, which it may share with other nodes.
    if not hardware.memory_gib and node_type.source_of("memory") is Source.FILE:
        memory_gib = resources.get("memory", 0) / UNIT / 2**30 or memory_gib
    factor = 0.0 if _has_tpus(node_type) else hardware.family_factor
    accelerators = accelerators_of(node_type)
    rate = accelerators.rate(rates) if accelerators.amount else 0.0
    return (
        rates.of_host(cpus, 0) * factor,
        rates.of_host(0, memory_gib) * factor,
        accelerators.amount * (unknown_rate if rate is None else rate),
    )


def accelerators_of(node_type: NodeType) -> Accelerators:
    """By the file's hardware, and where that is silent or leaves a choice, by what Ray has."""
    hardware, resources = node_type.hardware, node_type.resources
    named = accelerator_types(resources) or hardware.likely_models
    named = named or tuple(filter(None, [node_type.labels.get(ACCELERATOR_LABEL)]))
    models = tuple(model_in(each) or each for each in named) or hardware.models
    # The file can be the more exact: Ray calls both sizes of A100 the same.
    if len(hardware.models) == 1 and model_in(hardware.models[0]):
        models = hardware.models
    devices = {name: resources[name] / UNIT for name in DEVICE_RESOURCES.intersection(resources)}
    if "neuron_cores" in devices:
        devices["neuron_cores"] /= NEURON_CORES["Inferentia2"]
    # Ray has one name for all Neuron chips, so only the file can say which one it is.
    if "neuron_cores" in (hardware.device, *devices):
        chips = hardware.models or [x for x in hardware.likely_models if x in NEURON_CORES]
        models = tuple(chips or filter(PER_ACCELERATOR.__contains__, NEURON_CORES))
    told = sum(sorted(devices.values()))
    is_exact = hardware.accelerators and hardware.cpus
    return Accelerators(
        hardware.accelerators if is_exact else max(hardware.accelerators, told), models
    )


def is_spot(node_type: NodeType) -> bool:
    return node_type.hardware.spot or node_type.labels.get(_MARKET_LABEL) == "spot"


def is_plain(node_type: NodeType) -> bool:
    """It may be launched, and has no accelerator of any kind."""
    has_accelerator = ACCELERATOR_LABEL in node_type.labels or any(
        name in DEVICE_RESOURCES or name.startswith(ACCELERATOR_PREFIX)
        for name in node_type.resources
    )
    hardware = node_type.hardware
    # A pod that selects GPU machines brings one up, whether or not it asks for a GPU.
    has_accelerator |= bool(hardware.accelerators or hardware.models)
    return node_type.max_workers > 0 and not has_accelerator


def _unknown_rate(spec: ClusterSpec, rates: Rates) -> float:
    least = rates.of_accelerator(UNKNOWN) or 0.0
    is_given = UNKNOWN in rates.accelerators or UNKNOWN in rates.hub_accelerators
    for each in () if is_given else spec.node_types.values():
        if (accelerators := accelerators_of(each)).amount and (rate := accelerators.rate(rates)):
            if each.price_per_hour is not None:
                rate = each.price_per_hour / accelerators.amount
            least = max(least, ABOVE_KNOWN * rate)
    return least


def _has_tpus(node_type: NodeType) -> bool:
    return node_type.hardware.device == "TPU" or "TPU" in node_type.resources


def _is_custom(name: str) -> bool:
    is_priced = name in ("CPU", "memory") or name in DEVICE_RESOURCES
    return not (is_priced or name.startswith((ACCELERATOR_PREFIX, "TPU-")) or is_rays_own(name))
