"""The answer to `Explain`."""

from heliostat_autoscaler.explanations.subjects import explain

__all__ = ["explain"]
