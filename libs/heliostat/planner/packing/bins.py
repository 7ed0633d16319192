"""The free room on many nodes at once, and the rules for what fits in it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from heliostat.model.resources import UNIT

Floats = NDArray[np.float64]
Ints = NDArray[np.intp]
Mask = NDArray[np.bool_]

# More than any count, and still far from overflow when multiplied by a price.
PLENTY = 1e15


@dataclass(frozen=True)
class Rules:
    sizes: Floats
    """[item, dimension]"""
    caps: Floats
    """[origin, item]: the most that one node may hold, whatever room it has."""
    spread: Ints
    """[item]: its group of items that must be kept apart, or -1."""
    quotas: Floats
    """[origin, group]: the most items of the group that one node may hold."""
    whole: Floats
    """[kind of device, item]: how many whole devices it takes."""
    share: Floats
    """[kind of device, item]: what it takes of one more device, out of `UNIT`."""

    @cached_property
    def divisors(self) -> Floats:
        """[dimension, item]: the sizes, with zero made so small that it never binds."""
        return np.ascontiguousarray(np.maximum(self.sizes.T, 0.5 / PLENTY))

    @cached_property
    def spread_items(self) -> Ints:
        return np.flatnonzero(self.spread >= 0)

    @cached_property
    def device_uses(self) -> tuple[Ints, Ints]:
        """An item for each distinct use of devices, and the use of each of `device_items`."""
        taken = (self.whole * UNIT + self.share)[:, self.device_items]
        uses: dict[tuple[float, ...], int] = {}
        use_of = [uses.setdefault(tuple(column), len(uses)) for column in taken.T.tolist()]
        firsts = [use_of.index(use) for use in range(len(uses))]
        return self.device_items[firsts], np.array(use_of, dtype=np.intp)

    @cached_property
    def device_items(self) -> Ints:
        """The items that take devices, largest first."""
        taken = (self.whole * UNIT + self.share).sum(axis=0)
        return np.argsort(-taken, kind="stable")[: np.count_nonzero(taken)]


@dataclass
class Bins:
    """One row for each node. A fraction of a device must fit on one device, so each is tracked."""

    rules: Rules
    origin: Ints
    """[row]: where it finds its caps and quotas."""
    free: Floats
    """[row, dimension]"""
    devices: Floats
    """[row, kind of device, device]: what is free on each, out of `UNIT`."""
    load: Floats
    """[row, item]"""

    def __len__(self) -> int:
        return len(self.origin)

    def take(self, rows: Ints | Mask) -> Self:
        """A copy of some rows."""
        return type(self)(
            self.rules, self.origin[rows], self.free[rows], self.devices[rows], self.load[rows]
        )

    def joined(self, other: Self) -> Self:
        return type(self)(
            self.rules,
            np.concatenate([self.origin, other.origin]),
            np.concatenate([self.free, other.free]),
            np.concatenate([self.devices, other.devices]),
            np.concatenate([self.load, other.load]),
        )

    def copy_row(self, source: int, target: int) -> None:
        for array in (self.origin, self.free, self.devices, self.load):
            array[target] = array[source]

    def narrowed(self, rows: Ints, items: Ints, most: Floats) -> Self:
        """The room on `rows` seen afresh: unloaded, for `items` only, at most `most` of each."""
        rules = self.rules
        sizes = rules.sizes[items]
        dimensions = sizes.any(axis=0)
        kinds = (rules.whole[:, items] + rules.share[:, items]).any(axis=1)
        caps = rules.caps[self.origin[rows, None], items] - self.load[rows[:, None], items]
        groups, spread = np.unique(rules.spread[items], return_inverse=True)
        narrow = Rules(
            sizes=sizes[:, dimensions],
            caps=np.minimum(np.maximum(caps, 0), most),
            spread=spread - (groups < 0).sum(),
            quotas=self._quotas_left()[rows][:, groups[groups >= 0]],
            whole=rules.whole[kinds][:, items],
            share=rules.share[kinds][:, items],
        )
        free, devices = self.free[rows][:, dimensions], self.devices[rows][:, kinds]
        return type(self)(narrow, np.arange(len(rows)), free, devices, np.zeros_like(caps))

    def with_rules(self, **changes: Floats) -> Self:
        return replace(self, rules=replace(self.rules, **changes))  # type: ignore[arg-type]

    def headroom(self) -> Floats:
        """[row, item]: how many more would fit by the dimensions alone, unrounded."""
        ratio = np.full(self.load.shape, PLENTY)
        # The half keeps a quotient off the edge of a whole number, and 0 / 0 away.
        for free, divisor in zip((self.free + 0.5).T, self.rules.divisors, strict=True):
            np.minimum(ratio, free[:, None] / divisor, out=ratio)
        return ratio

    def fit(self, headroom: Floats | None = None) -> Floats:
        """[row, item]: how many more fit, for each item alone."""
        rules = self.rules
        fit = np.floor(self.headroom() if headroom is None else headroom)
        np.minimum(fit, rules.caps[self.origin] - self.load, out=fit)
        if len(items := rules.spread_items):
            fit[:, items] = np.minimum(fit[:, items], self._quotas_left()[:, rules.spread[items]])
        if len(items := rules.device_items):
            samples, use_of = rules.device_uses
            fit[:, items] = np.minimum(fit[:, items], self._fit_on_devices(samples)[:, use_of])
        return np.maximum(fit, 0, out=fit)

    def fit_of(self, item: int) -> Floats:
        """[row]: one column of `fit`, without the cost of the others."""
        rules = self.rules
        fit: Floats = np.floor((self.free + 0.5) / rules.divisors[:, item]).min(
            axis=1, initial=PLENTY
        )
        np.minimum(fit, rules.caps[self.origin, item] - self.load[:, item], out=fit)
        if (group := rules.spread[item]) >= 0:
            held = self.load[:, rules.spread == group].sum(axis=1)
            np.minimum(fit, rules.quotas[self.origin, group] - held, out=fit)
        if rules.whole[:, item].any() or rules.share[:, item].any():
            np.minimum(fit, self._fit_on_devices(np.array([item]))[:, 0], out=fit)
        return np.maximum(fit, 0, out=fit)

    def put(self, items: Ints | int, counts: Floats) -> None:
        """Add `counts[row]` of `items[row]`, or of one item, to each row. They must fit."""
        rules = self.rules
        self.free -= rules.sizes[items] * counts[:, None]
        self.load[np.arange(len(self)), items] += counts
        for kind, (whole, share) in enumerate(zip(rules.whole, rules.share, strict=True)):
            if (counts * (whole[items] + share[items])).any():
                shares = np.broadcast_to(share[items], counts.shape)
                _occupy(self.devices[:, kind], counts * whole[items], counts, shares)

    def put_loads(self, loads: Floats) -> Floats:
        """Add whole loads that fit in sum. Returns them, less what the devices could not take."""
        loads = loads.copy()
        plain = loads.copy()
        items = self.rules.device_items
        for item in items[loads[:, items].any(axis=0)]:
            on_devices = self._fit_on_devices(np.array([item]))[:, 0]
            loads[:, item] = np.minimum(loads[:, item], on_devices)
            self.put(int(item), loads[:, item])
            plain[:, item] = 0
        self.free -= plain @ self.rules.sizes
        self.load += plain
        return loads

    def can_take(self, loads: Floats) -> Mask:
        """[row]: whether its whole load fits. The rows are changed."""
        taken = (self.put_loads(loads) == loads).all(axis=1)
        within_caps = (self.load <= self.rules.caps[self.origin]).all(axis=1)
        has_room = (self.free >= 0).all(axis=1) & (self._quotas_left() >= 0).all(axis=1)
        fits: Mask = taken & within_caps & has_room
        return fits

    def _quotas_left(self) -> Floats:
        rules = self.rules
        left = rules.quotas[self.origin]
        if len(items := rules.spread_items):
            rows, columns = np.nonzero(held := self.load[:, items])
            np.subtract.at(left, (rows, rules.spread[items[columns]]), held[rows, columns])
        return left

    def _fit_on_devices(self, items: Ints) -> Floats:
        fit = np.full((len(self), len(items)), PLENTY)
        for kind in range(self.devices.shape[1]):
            whole, share = self.rules.whole[kind, items], self.rules.share[kind, items]
            devices = self.devices[:, kind]
            unused = (devices == UNIT).sum(axis=1)[:, None]
            np.minimum(fit, np.floor((unused + 0.5) / np.maximum(whole, 0.5 / PLENTY)), out=fit)
            if share.any():
                divisor = np.maximum(share, 1)
                shares = np.floor(devices[:, None, :] / divisor[:, None]).sum(axis=2)
                # Each whole device that an item takes is lost to the shares too.
                paired = np.floor(shares / (whole * np.floor(UNIT / divisor) + 1))
                np.minimum(fit, np.where(share > 0, paired, PLENTY), out=fit)
        return fit


def _occupy(devices: Floats, whole: Floats, shares: Floats, share: Floats) -> None:
    """Take whole devices, then put each share on the fullest device with room, as Ray does."""
    unused = devices == UNIT
    devices[unused & (unused.cumsum(axis=1) <= whole[:, None])] = 0
    devices.sort(axis=1)
    slots = np.floor(devices / np.maximum(share, 1)[:, None])
    before = slots.cumsum(axis=1) - slots
    devices -= np.minimum(np.maximum(shares[:, None] - before, 0), slots) * share[:, None]
