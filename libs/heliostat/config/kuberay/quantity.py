"""Kubernetes quantities, exactly. lightkube's parser rounds to 1/1,000, coarser than Ray counts."""

import re
from decimal import Decimal
from fractions import Fraction

_SUFFIXES = {
    **{suffix: Fraction(1000) ** power for power, suffix in enumerate("num kMGTPE", -3)},
    **{f"{suffix}i": Fraction(1024) ** power for power, suffix in enumerate("KMGTPE", 1)},
}
_QUANTITY = re.compile(
    r"(?P<number>[-+]?(?:[0-9]{1,40}(?:\.[0-9]{0,40})?|\.[0-9]{1,40}))"
    r"(?:(?P<suffix>[KMGTPE]i|[numkMGTPE])|[eE](?P<exponent>[-+]?[0-9]{1,3}))?"
)


def parse_quantity(text: str) -> Fraction | None:
    if (match := _QUANTITY.fullmatch(text)) is None:
        return None
    scale = _SUFFIXES.get(match["suffix"]) or Fraction(10) ** int(match["exponent"] or 0)
    return Fraction(Decimal(match["number"])) * scale
