"""Frozen values that the services exchange and the planner and the lifecycle decide on.

An *instance* is the provider's machine, a *node* is Ray's process on it, and a *node type* is
their template. Times are seconds since the epoch, and resource amounts are fixed-point integers.
"""
