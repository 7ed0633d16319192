"""The telemetry service: decisions, costs and LLM deployments. It is never in the control path."""
