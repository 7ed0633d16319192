"""`heliostat cost`: what the cluster cost, and what for."""
