"""The registry's deployments, as a report has them."""

from collections.abc import Sequence

from heliostat.api.hub.v1.report_pb2 import ModelList
from heliostat.api.telemetry.v1.models_pb2 import ModelRecord
from heliostat.wire.report_limits import MAX_MODELS_BYTES

# For the tag and the length before each record, and for `omitted`.
_FRAMING_BYTES = 4


def model_list(records: Sequence[ModelRecord]) -> ModelList:
    """If they do not fit, the bundles go first, and then those that need the fewest GPUs."""
    models = ModelList(records=records)
    if models.ByteSize() > MAX_MODELS_BYTES:
        for each in models.records:
            del each.model.bundles[:]
    if (excess := models.ByteSize() - MAX_MODELS_BYTES) > 0:
        models.records.sort(key=lambda each: -each.gpus_at_max)
        while excess + _FRAMING_BYTES > 0:
            excess -= models.records.pop().ByteSize()
            models.omitted += 1
    return models
