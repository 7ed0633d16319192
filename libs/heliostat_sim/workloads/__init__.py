"""Workloads: the work that arrives, and how machines are supplied for it."""
