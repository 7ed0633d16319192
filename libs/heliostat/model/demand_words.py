"""Counted demand in words, such as `14 tasks or actors (1 CPU each)`.

The API describes one unit of demand, as `{1 CPU}` or `PACK group of 4 x {1 GPU}`. These functions
start from that description, so that the services and the command line word it alike.
"""

from heliostat.model.plan import DemandKind
from heliostat.model.reason import counted

GROUP_OF = " group of "

# Ray reports pending tasks and actors together.
_ONE, _MANY = "task or actor", "tasks or actors"
_PURPOSES = {
    DemandKind.FLOOR: "from request_resources",
    DemandKind.SPARE: "of spare capacity",
    DemandKind.REPLACEMENT: "from draining nodes",
}


def demand_in_words(kind: DemandKind, count: int, description: str, adjective: str = "") -> str:
    """`adjective`, such as `pending`, goes before the noun of tasks, actors or placement groups."""
    before = f"{adjective} " if adjective else ""
    if kind is DemandKind.GANG:
        strategy, _, bundles = description.partition(GROUP_OF)
        return f"{counted(count, f'{before}{strategy} placement group')} ({bundles})"
    needs = needs_in_words(count, description)
    if kind in _PURPOSES:
        return f"{counted(count, 'bundle')} {needs} {_PURPOSES[kind]}"
    return f"{count:,} {before}{_ONE if count == 1 else _MANY} {needs}"


def needs_in_words(count: int, description: str) -> str:
    """For example `(1 CPU, 1 GPU each)`, or `(1 CPU each, on zone in (a))` with a selector."""
    amounts, on, labels = description.removeprefix("{").partition("} on ")
    amounts = amounts if on else amounts.removesuffix("}")
    each = " each" if count != 1 and amounts else ""
    return f"({amounts or 'no resources'}{each}{f', on {labels}' if on else ''})"
