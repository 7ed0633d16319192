"""Which rows of the ledger's tables a query adds up, and how much of each."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from heliostat.cost.groups import SMALLER, GroupBy
from heliostat.cost.series import Axis


class Part(NamedTuple):
    """The steps of one key that lie wholly within a range."""

    unit: int
    """The parts of one unit are added together."""
    key: int
    start_s: float
    end_s: float
    step_s: int = 0
    """Only the steps of this length. 0 means all."""
    share: float = 1.0


class Grain(NamedTuple):
    """For a chart. Its steps take the place of the units, and only its names are told apart."""

    axis: Axis
    by: GroupBy
    names: Sequence[str]


IN_NAMES = "IN (SELECT value FROM json_each(:names))"
PARTS = "parts AS MATERIALIZED (SELECT {} FROM json_each(:parts))".format(
    ", ".join(f"json_extract(value, '$[{n}]') AS {name}" for n, name in enumerate(Part._fields))
)


def rows_of(table: str) -> str:
    """A FROM clause that needs `PARTS` and the values of `parameters`."""
    return f"parts CROSS JOIN {table} ON {in_part(table)}"


def in_part(table: str) -> str:
    return f"""
        {table}.key = parts.key
            AND {table}.start_s >= parts.start_s AND {table}.start_s < parts.end_s
            AND {table}.start_s + {table}.step_s <= parts.end_s
            AND (parts.step_s = 0 OR parts.step_s = {table}.step_s)
            AND (:type = '' OR :type = node_type)
    """


def unit_of(table: str, grain: Grain | None) -> str:
    # A hub may merge the first hour into its day while a query runs.
    return f"max({table}.start_s - :origin, 0) / :step" if grain else "unit"


def account_of(grain: Grain | None) -> tuple[str, str]:
    """What to select for the fields of an `Account`, and what of that to group by."""
    if not grain:
        return ("node_type, activity, estimated",) * 2
    if grain.by is GroupBy.NODE_TYPE:
        return f"{kept('node_type')}, activity, 0", f"{kept('node_type')}, activity"
    return "'', activity, 0", "activity"


def sums_of(figures: Sequence[str], grain: Grain | None) -> str:
    """A chart needs only the money, and short rows are sorted sooner."""
    return ", ".join("0.0" if grain and x != "money" else f"sum({x} * share)" for x in figures)


def kept(column: str, among: str = IN_NAMES) -> str:
    """The name, or else that of the smaller ones."""
    return f"iif({column} = '' OR {column} {among}, {column}, :smaller)"


def parameters(
    parts: Sequence[Part], node_type: str, grain: Grain | None = None
) -> dict[str, object]:
    values: dict[str, object] = {"parts": json.dumps(parts), "type": node_type}
    if grain:
        values |= {"origin": grain.axis.origin_s, "step": grain.axis.step_s}
        values |= {"names": json.dumps(grain.names), "smaller": smaller_name(grain.by)}
    return values


def smaller_name(by: GroupBy | None) -> str:
    return SMALLER.get(by, "(smaller node types)") if by else ""
