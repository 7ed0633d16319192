"""Reports the loop's results to Ray, Prometheus, the telemetry service and the status RPC."""
