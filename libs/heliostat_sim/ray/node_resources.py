"""What is free on one node, down to its single devices."""

from typing import NamedTuple, Self

from heliostat.model.resources import DEVICE_RESOURCES, UNIT, Resources, Shape, amount_of

# More than any host has, so such an amount is no count of devices.
MAX_DEVICES = 1024


class Grant(NamedTuple):
    shape: Shape
    shares: tuple[tuple[str, int, int], ...]
    """Each is a resource, the index of a device and the units taken from it."""


class NodeResources:
    __slots__ = ("_devices", "free")

    def __init__(self, total: Resources) -> None:
        self.free = dict(total)
        self._devices = {
            name: [min(UNIT, units - taken) for taken in range(0, units, UNIT)]
            for name, units in total.items()
            if name in DEVICE_RESOURCES and 0 < units <= MAX_DEVICES * UNIT
        }

    def copy(self) -> Self:
        other = type(self)({})
        other.free = dict(self.free)
        other._devices = {name: list(each) for name, each in self._devices.items()}
        return other

    def fits(self, shape: Shape) -> bool:
        for name, units in shape:
            free = self.free.get(name)
            if (amount_of(self.free, name) if free is None else free) < units:
                return False
            if devices := self._devices.get(name):
                if units < UNIT:
                    if max(devices) < units:
                        return False
                elif devices.count(UNIT) * UNIT < units:
                    return False
        return True

    def take(self, shape: Shape) -> Grant:
        """`shape` must fit. A fraction goes on the fullest device that can hold it."""
        shares = []
        for name, units in shape:
            self.free[name] = amount_of(self.free, name) - units
            devices = self._devices.get(name)
            while devices and units:
                share = min(units, UNIT)
                index = devices.index(min(free for free in devices if free >= share))
                devices[index] -= share
                units -= share
                shares.append((name, index, share))
        return Grant(shape, tuple(shares))

    def give_back(self, grant: Grant) -> None:
        for name, units in grant.shape:
            self.free[name] += units
        for name, index, share in grant.shares:
            self._devices[name][index] += share
