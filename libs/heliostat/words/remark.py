"""A sentence whose first words a view may colour."""

from typing import Literal, NamedTuple

Tone = Literal["bad", "warning", "good", "info", "strong", "plain"]


class Remark(NamedTuple):
    lead: str
    tone: Tone
    rest: str = ""
