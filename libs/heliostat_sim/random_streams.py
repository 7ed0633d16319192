"""Randomness by name, so that drawing more of one thing never shifts the draws of another."""

import math
from random import Random
from typing import NamedTuple

_Z_95 = 1.6448536269514722


def stream(seed: int, *name: object) -> Random:
    """The same seed and name give the same numbers in every process."""
    return Random(repr((seed, *name)))


class Span(NamedTuple):
    """A length of time: log-normal with this median and 95th percentile, or else fixed."""

    median_s: float
    p95_s: float | None = None

    @property
    def mean_s(self) -> float:
        return self.median_s * math.exp(self._sigma**2 / 2)

    def draw(self, random: Random) -> float:
        sigma = self._sigma
        return self.median_s * random.lognormvariate(0.0, sigma) if sigma else self.median_s

    @property
    def _sigma(self) -> float:
        if self.p95_s is None or not 0 < self.median_s < self.p95_s:
            return 0.0
        return math.log(self.p95_s / self.median_s) / _Z_95
