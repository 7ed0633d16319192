"""The hub: the telemetry service's stores with a key for each cluster, and the RPCs over them."""
