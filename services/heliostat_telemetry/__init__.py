"""The telemetry service: the history of decisions. It is never in the control path."""
