"""Which rows of the ledger's tables a query adds up, and how much of each."""

import json
from collections.abc import Sequence
from typing import NamedTuple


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


PARTS = "parts AS MATERIALIZED (SELECT {} FROM json_each(:parts))".format(
    ", ".join(f"json_extract(value, '$[{n}]') AS {name}" for n, name in enumerate(Part._fields))
)


def rows_of(table: str) -> str:
    """A FROM clause that needs `PARTS` and the values of `parameters`."""
    return f"""
        parts CROSS JOIN {table} ON {table}.key = parts.key
            AND {table}.start_s >= parts.start_s AND {table}.start_s < parts.end_s
            AND {table}.start_s + {table}.step_s <= parts.end_s
            AND (parts.step_s = 0 OR parts.step_s = {table}.step_s)
            AND (:type = '' OR :type = node_type)
    """


def parameters(parts: Sequence[Part], node_type: str) -> dict[str, object]:
    return {"parts": json.dumps(parts), "type": node_type}
