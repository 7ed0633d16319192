"""Heliostat and Ray's autoscaler, each running the same simulated cluster."""
