"""`request_resources`, which reaches a GCS in two ways.

A driver that finds Ray's v2 flag on sends a constraint. Any other writes JSON to a key, and goes
on doing so after the flag is set. So both may exist, and the one that changed last wins.
"""

import json
from collections import Counter
from collections.abc import Hashable
from types import UnionType

from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb
from heliostat.config.labels import label_rule
from heliostat.errors import InvalidInputError
from heliostat.model.demand import Bundle
from heliostat.model.resources import to_fixed, to_shape
from heliostat.wire.bundles import write_requests
from heliostat_state.gcs.mirror import floor_content


class ResourceRequests:
    def __init__(self) -> None:
        self._value: bytes | None = None
        self._constraint: Hashable = ()
        self._from_key: ray_pb.ClusterResourceConstraint | None = None
        """Set while the key is the one that changed last."""

    def see_key(self, value: bytes | None) -> None:
        """A value that cannot be read raises once, and leaves the last good one in force."""
        if value != self._value:
            self._value = value
            self._from_key = _parse(value) if value else None

    def prefer_constraint(self) -> None:
        """Note that the constraint was just written, if only with what it held before."""
        self._from_key = None

    def apply(self, state: ray_pb.ClusterResourceState) -> None:
        """Put the winner in `state`. If both have changed since the last call, the key loses."""
        constraint = floor_content(state)
        # No constraint at all is not a request: that is what a restart of the GCS leaves.
        if constraint and constraint != self._constraint:
            self.prefer_constraint()
        self._constraint = constraint
        if self._from_key is not None:
            del state.cluster_resource_constraints[:]
            state.cluster_resource_constraints.append(self._from_key)


def _parse(value: bytes) -> ray_pb.ClusterResourceConstraint:
    try:
        entries = json.loads(value)
        if not isinstance(entries, list):
            raise InvalidInputError("the value is not a list")
        counts = Counter(map(_read_bundle, entries))
        del counts[Bundle(())]
        return ray_pb.ClusterResourceConstraint(resource_requests=write_requests(counts))
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"the value is not JSON in UTF-8: {error}") from error


def _read_bundle(entry: object) -> Bundle:
    amounts = entry
    selector: object = {}
    # Ray 2.47 and 2.61 write bare amounts. Some versions in between wrap them with a selector.
    if isinstance(entry, dict) and isinstance(entry.get("resources"), dict):
        amounts, selector = entry["resources"], entry.get("label_selector") or {}
    if not (isinstance(amounts, dict) and _all_are(amounts, int | float)):
        raise InvalidInputError("an entry is not a map from resources to amounts")
    if not (isinstance(selector, dict) and _all_are(selector, str)):
        raise InvalidInputError("a label_selector is not a map from labels to text")
    rules = tuple(sorted(label_rule(key, text) for key, text in selector.items()))
    return Bundle(to_shape(to_fixed(amounts, "an entry")), (rules,))


def _all_are(values: dict[str, object], kind: type | UnionType) -> bool:
    return all(isinstance(value, kind) for value in values.values())
