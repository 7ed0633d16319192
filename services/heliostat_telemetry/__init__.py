"""The telemetry service: the history of decisions, and costs. It is never in the control path."""
