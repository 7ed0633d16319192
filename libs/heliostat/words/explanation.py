"""The parts of an explanation."""

from collections.abc import Mapping

from heliostat.api.autoscaler.v1 import chain_pb2

STAGES: Mapping[int, str] = {
    chain_pb2.STAGE_RAY: "Ray",
    chain_pb2.STAGE_HELIOSTAT: "Heliostat",
    chain_pb2.STAGE_PROVIDER: "Provider",
    chain_pb2.STAGE_NEXT: "Next",
}
