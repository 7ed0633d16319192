"""Where a policy can be given, and which one counts when there are several.

The order is `--policy`, then the variable `HELIOSTAT_POLICY`, then the config's own policy.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from heliostat.config.diagnostics import Diagnostic, DiagnosticCode
from heliostat.config.parsing.document import Document, shown
from heliostat.errors import InvalidInputError

POLICY_ANNOTATION = "heliostat/policy"
POLICY_VARIABLE = "HELIOSTAT_POLICY"


class PolicyText(NamedTuple):
    """A policy that is written as text, in a variable or an annotation."""

    at: Document

    def parse(self) -> Document:
        if not isinstance(self.at.data, str):
            cause = f"must be text that holds YAML or JSON, not {shown(self.at.data)}"
            raise self.at.error(f"{cause}; begin it with |")
        policy = Document.parse(self.at.data, self.at.place())
        if isinstance(policy.data, str):
            raise policy.error(f"must hold the policy itself, not {shown(policy.data)}")
        return policy

    def says_the_same_as(self, policy: Document) -> bool:
        try:
            return bool(self.parse().data == policy.data)
        except InvalidInputError:
            return False


def from_own_environment(value: str | None) -> list[PolicyText]:
    """`value` is that of the variable in this process. An empty one counts as unset."""
    at = Document(f"the environment variable {POLICY_VARIABLE}", value, None)
    return [PolicyText(at)] if value else []


def overridden(others: Sequence[PolicyText], chosen: Document) -> Iterator[Diagnostic]:
    for other in others:
        if other.at.data and not other.says_the_same_as(chosen):
            yield not_used(other.at, chosen)


def not_used(place: Document, chosen: Document) -> Diagnostic:
    message = f"{place.place()} is not used, since {chosen.source} is given"
    return Diagnostic(DiagnosticCode.POLICY, message, line=place.line(), field=place.field())
