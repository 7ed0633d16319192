"""`heliostat ui`."""
