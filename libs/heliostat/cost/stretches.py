"""Sets of moments, as ordered stretches of whole microseconds that do not touch."""

from collections.abc import Iterable, Sequence

US = 10**6

Stretches = Sequence[tuple[int, int]]


def joined(stretches: Iterable[tuple[int, int]]) -> Stretches:
    """From stretches in any order, which may overlap."""
    found: list[tuple[int, int]] = []
    for start_us, end_us in sorted(stretches):
        if found and start_us <= found[-1][1]:
            found[-1] = found[-1][0], max(found[-1][1], end_us)
        elif start_us < end_us:
            found.append((start_us, end_us))
    return found


def without(stretches: Stretches, others: Stretches) -> Stretches:
    found, at = [], 0
    for start_us, end_us in stretches:
        from_us = start_us
        while at < len(others) and others[at][0] < end_us:
            if others[at][0] > from_us:
                found.append((from_us, others[at][0]))
            from_us = max(from_us, others[at][1])
            if from_us > end_us:
                break
            at += 1
        if from_us < end_us:
            found.append((from_us, end_us))
    return found


def length_us(stretches: Stretches) -> int:
    return sum(end_us - start_us for start_us, end_us in stretches)
