"""The policy document: Heliostat's own settings."""

from dataclasses import replace
from typing import Annotated

from pydantic import ConfigDict, Field

from heliostat.config.document import Document, did_you_mean
from heliostat.config.fields import Count, Name, Price, Seconds, Section
from heliostat.model.spec import ClusterSpec, Policy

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


def with_policy(spec: ClusterSpec, document: Document) -> tuple[ClusterSpec, list[str]]:
    """`spec` with this policy and its prices in place of its own, and any warnings."""
    file = document.validate(PolicyFile)
    node_types = {
        name: replace(node_type, price_per_hour=file.prices.get(name))
        for name, node_type in spec.node_types.items()
    }
    warnings = [
        f"{document.place('prices', name)} is not a node type{did_you_mean(name, node_types)}"
        for name in sorted(file.prices.keys() - node_types.keys())
    ]
    policy = Policy(**file.model_dump(exclude={"prices"}))
    return replace(spec, node_types=node_types, policy=policy), warnings
