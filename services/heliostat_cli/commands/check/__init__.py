"""`heliostat check`: reads a config and reports its faults."""
