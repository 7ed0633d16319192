"""Bundles as messages."""

from collections.abc import Mapping

from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb
from heliostat.model.demand import Bundle
from heliostat.model.resources import to_floats
from heliostat.wire.ray_state import MAX_COUNT


def write_selectors(bundle: Bundle) -> list[ray_pb.LabelSelector]:
    if not any(bundle.selectors):
        return []
    return [
        ray_pb.LabelSelector(
            label_constraints=[
                ray_pb.LabelSelectorConstraint(
                    label_key=key,
                    operator=ray_pb.LABEL_OPERATOR_NOT_IN if negated else ray_pb.LABEL_OPERATOR_IN,
                    label_values=values,
                )
                for key, values, negated in selector
            ]
        )
        for selector in bundle.selectors
    ]


def write_bundle(bundle: Bundle) -> ray_pb.ResourceRequest:
    return ray_pb.ResourceRequest(
        resources_bundle=to_floats(dict(bundle.shape)), label_selectors=write_selectors(bundle)
    )


def write_requests(counts: Mapping[Bundle, int]) -> list[ray_pb.ResourceRequestByCount]:
    return [
        ray_pb.ResourceRequestByCount(request=write_bundle(bundle), count=min(count, MAX_COUNT))
        for bundle, count in sorted(counts.items())
    ]
