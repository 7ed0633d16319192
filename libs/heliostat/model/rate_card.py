"""Rates for estimating what a host costs, in US dollars an hour, on demand.

They are rounded list prices for the eastern and central US. An accelerator's rate is what its
machines cost beyond their CPUs and memory, and lies between the clouds where they differ.
`docs/hardware.md` says how close the estimates come.

A TPU's rate includes its host. Cards that none of the three clouds sells, such as the L40, are
priced like their nearest relatives. The rates are built in because the packages that keep such data
download it when they run, which an autoscaler in a closed network cannot rely on.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from heliostat.model.accelerators import has_words

DATE = "2027-01"
PER_CPU = 0.034
PER_GIB = 0.004
SPOT_DISCOUNT = 0.6
UNKNOWN = "unknown"
"""The key of the rate for an accelerator whose model is not known, or has no rate."""

PER_ACCELERATOR: Mapping[str, float] = {
    # NVIDIA
    "K80": 0.5,
    "M60": 0.5,
    "P4": 0.6,
    "P40": 1.4,
    "P100": 1.45,
    "V100": 2.6,
    "T4": 0.4,
    "T4G": 0.3,
    "L4": 0.6,
    "A10G": 0.8,
    "A10": 0.9,
    "L40S": 1.7,
    "RTX-PRO-4500": 2.0,
    "RTX-PRO-6000": 2.9,
    "A100": 2.2,
    "A100-80G": 2.9,
    "H100": 6.0,
    "H200": 7.0,
    "B200": 12.0,
    "GB200": 14.0,
    "B300": 15.0,
    "GB300": 17.0,
    # The three clouds do not sell these, so each is placed among its nearest relatives.
    "A30": 1.0,
    "A40": 1.2,
    "L20": 1.2,
    "L40": 1.5,
    "A800": 2.9,
    "H20": 3.5,
    "H800": 6.0,
    "GH200": 6.0,
    # AMD and Intel
    "V520": 0.2,
    "MI25": 0.6,
    "MI300X": 4.7,
    "Gaudi": 0.85,
    # AWS Neuron, by the chip
    "Inferentia": 0.08,
    "Inferentia2": 0.6,
    "Trainium": 0.95,
    "Trainium2": 1.5,
    # By the chip. A TPU's price includes its host.
    "TPU-V2": 1.15,
    "TPU-V3": 2.0,
    "TPU-V4": 3.2,
    "TPU-V5LITEPOD": 1.2,
    "TPU-V5P": 4.2,
    "TPU-V6E": 2.7,
    "TPU-V7X": 12.0,
    UNKNOWN: 6.3,
}


@dataclass(frozen=True, slots=True)
class Rates:
    """The policy's changes to the rate card. None leaves a rate as it is."""

    cpu: float | None = None
    memory_gib: float | None = None
    accelerators: Mapping[str, float] = field(default_factory=dict)
    spot_discount: float | None = None
    multiplier: float | None = None
    """For each rate that is not changed here, as for a discount or another currency."""
    hub_accelerators: Mapping[str, float] = field(default_factory=dict)
    """For the models that no key of `accelerators` covers, however closely one of these does."""

    @property
    def spot_saving(self) -> float:
        """The share of the price that spot saves."""
        return SPOT_DISCOUNT if self.spot_discount is None else self.spot_discount

    @property
    def is_the_card(self) -> bool:
        """Every on-demand rate is the card's, and so in US dollars."""
        given = self.cpu, self.memory_gib, *self.accelerators, *self.hub_accelerators
        return self.multiplier in (None, 1) and all(each is None for each in given)

    def over(self, hub: "Rates") -> "Rates":
        """These rates, and the hub's for each that they leave out."""
        return Rates(
            hub.cpu if self.cpu is None else self.cpu,
            hub.memory_gib if self.memory_gib is None else self.memory_gib,
            self.accelerators,
            hub.spot_discount if self.spot_discount is None else self.spot_discount,
            self.multiplier or hub.multiplier,
            hub.accelerators,
        )

    def of_host(self, cpus: float, memory_gib: float) -> float:
        per_cpu = PER_CPU * (self.multiplier or 1) if self.cpu is None else self.cpu
        per_gib = PER_GIB * (self.multiplier or 1) if self.memory_gib is None else self.memory_gib
        return cpus * per_cpu + memory_gib * per_gib

    def of_accelerator(self, model: str) -> float | None:
        # An A100 whose size is not stated is taken to be the smaller one.
        for given in (self.accelerators, self.hub_accelerators):
            if key := closest_key("A100-40G" if model == "A100" else model, given):
                return given[key]
        key = closest_key(model, PER_ACCELERATOR)
        return PER_ACCELERATOR[key] * (self.multiplier or 1) if key else None


def closest_key(model: str, rates: Mapping[str, float]) -> str | None:
    """`A100-80G` has its own rate if there is one, and otherwise that of `A100`."""
    if model in rates:
        return model
    return max((key for key in rates if has_words(model, key)), key=len, default=None)
