"""The policy document: Heliostat's own settings."""

from typing import Annotated

from pydantic import ConfigDict, Field

from heliostat.config.fields import Count, Name, Price, Seconds, Section
from heliostat.model.spec import Policy

_DEFAULTS = Policy()


class PolicyFile(Section):
    """A key that we do not know is an error: it is ours to spell, and it may guard money."""

    model_config = ConfigDict(extra="forbid")

    prices: dict[Name, Price] = Field(default_factory=dict)
    start_timeout_s: Annotated[Seconds, Field(gt=0)] = _DEFAULTS.start_timeout_s
    node_grace_s: Seconds = _DEFAULTS.node_grace_s
    load_lag_s: Seconds = _DEFAULTS.load_lag_s
    max_concurrent_drains: Count | None = _DEFAULTS.max_concurrent_drains
    fit_patience_s: Annotated[Seconds, Field(gt=0)] = _DEFAULTS.fit_patience_s
    strict_priority: bool = _DEFAULTS.strict_priority
    max_price_per_hour: Price | None = _DEFAULTS.max_price_per_hour

    def policy(self) -> Policy:
        return Policy(**self.model_dump(exclude={"prices"}))
