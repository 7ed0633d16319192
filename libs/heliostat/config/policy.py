"""The policy document: Heliostat's own settings."""

import math
from dataclasses import fields, replace
from typing import Annotated, Any

from pydantic import AfterValidator, ConfigDict, Field, create_model

from heliostat.config.fields import MAX_NODE_TYPES, ConfigSection, Count, Name, Price, Seconds
from heliostat.config.parsing.document import Document, did_you_mean
from heliostat.config.rates import RatesEntry
from heliostat.config.resource_mistakes import (
    LEAST_REQUEST_BYTES,
    amounts_at,
    predefined_name,
    resource_mistakes,
)
from heliostat.config.spare import SpareEntry
from heliostat.model.holders import MAX_TEAM_KEY_CHARS
from heliostat.model.optimize_for import OptimizeFor
from heliostat.model.policy_settings import own_settings
from heliostat.model.spec import (
    ClusterSpec,
    HourlyPrice,
    LabelKey,
    Policy,
    PositiveSeconds,
    SecondsOrNever,
)

MAX_SPARE_ENTRIES = 100

_MAX_NAMED = 20
_Positive = Annotated[Seconds, Field(gt=0)]
# For each type that a field of `Policy` has, what a file may hold. A plain float is seconds.
_IN_A_FILE: dict[object, object] = {
    bool: bool,
    int | None: Count | None,
    float: Seconds,
    float | None: Seconds | None,
    PositiveSeconds: _Positive,
    PositiveSeconds | None: _Positive | None,
    SecondsOrNever: Annotated[
        Seconds | None, AfterValidator(lambda seconds: math.inf if seconds is None else seconds)
    ],
    HourlyPrice | None: Price | None,
    LabelKey: Annotated[Name, Field(min_length=1, max_length=MAX_TEAM_KEY_CHARS)],
    OptimizeFor | None: OptimizeFor | None,
}
_SET_BY_OPTIMIZE_FOR = (
    "capacity_deadline_s",
    "capacity_retry_s",
    "unneeded_launch_grace_s",
    "gang_deadline_s",
)
_SETTINGS: dict[str, Any] = {
    each.name: (_IN_A_FILE[each.type], each.default)
    for each in fields(Policy)
    if each.name not in ("spare", "rates")
}


class _Blocks(ConfigSection):
    """The keys that a file writes in another form than `Policy` holds."""

    # A key that we do not know is an error: it is ours to spell, and it may guard money.
    model_config = ConfigDict(extra="forbid")
    null_is_a_value = frozenset(f.name for f in fields(Policy) if f.type is SecondsOrNever)

    prices: dict[Name, Price] = Field(default_factory=dict, max_length=MAX_NODE_TYPES)
    rates: RatesEntry = Field(default_factory=RatesEntry)
    spare: list[SpareEntry] = Field(default_factory=list, max_length=MAX_SPARE_ENTRIES)


PolicyFile = create_model("PolicyFile", __base__=_Blocks, **_SETTINGS)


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
    warnings += file.rates.misspelt(document.part("rates"), spec)[:_MAX_NAMED]
    rates = file.rates.rates(document.part("rates"))
    settings = file.model_dump(include=set(_SETTINGS))
    for name in _SET_BY_OPTIMIZE_FOR if settings["optimize_for"] else ():
        if settings.pop(name) is not None:
            warnings.append(f"{document.place(name)} is not used, since optimize_for is given")
    policy = Policy(**settings, spare=spare, rates=rates)
    spec = replace(spec, node_types=node_types, policy=policy)
    source = f"{document.source}: {document.field()}" if document.keys else document.source
    return replace(spec, settings=own_settings(spec, source)), warnings
