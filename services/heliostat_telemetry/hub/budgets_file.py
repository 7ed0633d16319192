"""The hub's `--budgets` file: what each team may spend in a UTC month."""

import re
from typing import Annotated

import yaml
from pydantic import BaseModel, ConfigDict, Field

from heliostat.config.fields import Name
from heliostat.config.parsing.document import Document, shown

MAX_BUDGETS = 1000
# YAML would read 12.000 as twelve, 012000 as octal and 12:00 in base 60.
_PLAIN_AMOUNT = re.compile(r"[-+]?(0|[1-9][0-9_]*)((\.[0-9]{1,2})?|(\.[0-9]+)?[eE][-+]?[0-9]+)")
_Amount = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class _File(BaseModel):
    model_config = ConfigDict(extra="forbid")
    monthly: Annotated[dict[Name, _Amount], Field(max_length=MAX_BUDGETS)] | None = None


def read_budgets(text: str, source: str) -> dict[str, float]:
    """For example, `monthly: {vision: 12000, speech: 4500}`."""
    document = Document.parse(text, source)
    if document.data is None:
        raise document.error("the file is empty; to have no budgets, write `{}`")
    if isinstance(document.data, dict) and "monthly" not in document.data and document.data:
        raise document.error("the budgets go under the key `monthly`, as in `monthly: {ml: 12000}`")
    for team, amount in _entries(dict(_entries(document.root)).get("monthly")):
        # In `{ml: 12,000}` the comma begins another entry.
        if isinstance(amount, yaml.ScalarNode) and not amount.value and str(team).isdigit():
            raise document.error("write amounts with no separator for thousands", "monthly")
        if isinstance(amount, yaml.ScalarNode) and not _PLAIN_AMOUNT.fullmatch(amount.value):
            raise document.error(
                "must be an amount such as 12000 or 99.50, with no currency and no separator for "
                f"thousands, not {shown(amount.value or None)}",
                "monthly",
                team,
            )
    return document.validate(_File).monthly or {}


def _entries(node: yaml.Node | None) -> list[tuple[str, yaml.Node]]:
    pairs = node.value if isinstance(node, yaml.MappingNode) else ()
    return [(key.value, value) for key, value in pairs]
