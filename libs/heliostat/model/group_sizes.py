"""How many of a node type's waiting launches each placement group needs.

A queue that admits a request whole or not at all should not be asked for a part of a placement
group, which would sit idle. Only the planner sees the demand, so it marks the launches. For groups
of 2 and 3 hosts and one plain task, six launches have the marks 2, 2, 3, 3, 3 and 0.
"""

from collections import Counter
from collections.abc import Iterable
from itertools import chain, islice, repeat

from heliostat.model.fleet import ON_THE_WAY, Instance


def without_a_host(instances: Iterable[Instance], node_type: str) -> list[Instance]:
    of_type = (each for each in instances if each.node_type == node_type)
    return [each for each in of_type if each.state in ON_THE_WAY and not each.has_host]


def marks_for(sizes: Iterable[int], launches: int) -> list[int]:
    marks = chain.from_iterable(repeat(size, size) for size in sorted(sizes) if size > 1)
    return list(islice(chain(marks, repeat(0)), launches))


def sizes_from(marks: Iterable[int]) -> tuple[int, ...]:
    """From the smallest. Where some launches of a group have got a host, the rest are a group."""
    sizes = []
    for size, launches in Counter(filter(None, marks)).items():
        sizes += [size] * (launches // size) + [launches % size]
    return tuple(sorted(size for size in sizes if size > 1))
