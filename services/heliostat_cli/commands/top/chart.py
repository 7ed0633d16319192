"""A count over time, in block characters."""

import math
from collections.abc import Sequence
from itertools import pairwise

_BLOCKS = " ▁▂▃▄▅▆▇█"
_ASCII = " ...:::##"


def peaks(
    points: Sequence[tuple[float, int | None]], start_s: float, end_s: float, width: int
) -> list[int | None]:
    """The greatest value in each column's time. A point holds until the next."""
    columns: list[int | None] = [None] * width
    step_s = (end_s - start_s) / width
    for (from_s, value), (to_s, _) in pairwise([*points, (end_s, None)]):
        if value is not None and to_s >= start_s and step_s > 0:
            first = min(max(math.floor((from_s - start_s) / step_s), 0), width - 1)
            last = min(max(math.ceil((to_s - start_s) / step_s), first + 1), width)
            for index in range(first, last):
                columns[index] = max(columns[index] or 0, value)
    return columns


def bars(columns: Sequence[int | None], height: int, *, ascii_only: bool) -> list[str]:
    """Top row first. Zero is a base line, and what is unknown is blank."""
    blocks, most = _ASCII if ascii_only else _BLOCKS, max(filter(None, columns), default=1)
    eighths = [None if x is None else math.ceil(x / most * height * 8) for x in columns]

    def cell(level: int | None, row: int) -> str:
        if level == 0 and row == 0:
            return "_"
        return blocks[min(max((level or 0) - row * 8, 0), 8)]

    return ["".join(cell(level, row) for level in eighths) for row in reversed(range(height))]
