"""The answer to `Explain`."""

from heliostat_autoscaler.explain.by_target import explain

__all__ = ["explain"]
