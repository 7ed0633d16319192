"""Ray's own autoscaler, run against the model cluster. It needs the `ray` extra."""
