"""The policy document: Heliostat's own settings."""

from dataclasses import replace
from typing import Annotated

from pydantic import ConfigDict, Field

from heliostat.config.fields import MAX_NODE_TYPES, ConfigSection, Count, Name, Price, Seconds
from heliostat.config.parsing.document import Document, did_you_mean
from heliostat.config.resource_mistakes import (
    LEAST_REQUEST_BYTES,
    amounts_at,
    predefined_name,
    resource_mistakes,
)
from heliostat.config.spare import SpareEntry
from heliostat.model.spec import ClusterSpec, Policy

MAX_SPARE_ENTRIES = 100

_MAX_NAMED = 20
_DEFAULTS = Policy()
_Positive = Annotated[Seconds, Field(gt=0)]


class PolicyFile(ConfigSection):
    """A key that we do not know is an error: it is ours to spell, and it may guard money."""

    model_config = ConfigDict(extra="forbid")

    prices: dict[Name, Price] = Field(default_factory=dict, max_length=MAX_NODE_TYPES)
    start_timeout_s: _Positive = _DEFAULTS.start_timeout_s
    node_grace_s: Seconds = _DEFAULTS.node_grace_s
    load_lag_s: Seconds = _DEFAULTS.load_lag_s
    max_concurrent_drains: Count | None = _DEFAULTS.max_concurrent_drains
    fit_patience_s: _Positive = _DEFAULTS.fit_patience_s
    strict_priority: bool = _DEFAULTS.strict_priority
    max_price_per_hour: Price | None = _DEFAULTS.max_price_per_hour
    capacity_deadline_s: _Positive = _DEFAULTS.capacity_deadline_s
    provisioning_deadline_s: _Positive = _DEFAULTS.provisioning_deadline_s
    capacity_retry_s: _Positive = _DEFAULTS.capacity_retry_s
    unneeded_launch_grace_s: Seconds = _DEFAULTS.unneeded_launch_grace_s
    gang_deadline_s: _Positive | None = _DEFAULTS.gang_deadline_s
    replace_preempted: bool = _DEFAULTS.replace_preempted
    not_ready_grace_s: _Positive = _DEFAULTS.not_ready_grace_s
    over_maximum_deadline_s: Seconds | None = _DEFAULTS.over_maximum_deadline_s
    max_removals_per_minute: Count | None = _DEFAULTS.max_removals_per_minute
    shrink_without_drain: bool = _DEFAULTS.shrink_without_drain
    spare: Annotated[list[SpareEntry], Field(max_length=MAX_SPARE_ENTRIES)] = Field(
        default_factory=list
    )


def with_policy(spec: ClusterSpec, document: Document) -> tuple[ClusterSpec, list[str]]:
    """`spec` with this policy and its prices in place of its own, and any warnings."""
    file = document.validate(PolicyFile)
    node_types = {
        name: replace(node_type, price_per_hour=file.prices.get(name))
        for name, node_type in spec.node_types.items()
    }
    strays = sorted(file.prices.keys() - node_types.keys() - set(spec.set_aside))
    warnings = [
        f"{document.place('prices', name)} is not a node type{did_you_mean(name, node_types)}"
        for name in strays[:_MAX_NAMED]
    ]
    if more := len(strays[_MAX_NAMED:]):
        warnings.append(f"{document.place('prices')} has {more} more that are not node types")
    for n, entry in enumerate(file.spare):
        amounts = amounts_at(document.part("spare", n, "resources"), entry.resources)
        # A custom resource that a node type has is no mistake, whatever its name.
        suspects = {
            name: amount
            for name, amount in amounts.items()
            if predefined_name(name) == name
            or not any(name in each.resources for each in node_types.values())
        }
        mistakes = resource_mistakes(suspects, least_bytes=LEAST_REQUEST_BYTES)
        warnings += [each.sentence for each in mistakes]
    spare = tuple(entry.spare(document.part("spare", n)) for n, entry in enumerate(file.spare))
    policy = Policy(**file.model_dump(exclude={"prices", "spare"}), spare=spare)
    return replace(spec, node_types=node_types, policy=policy), warnings
