"""A model cluster in virtual time, for running an autoscaler against a workload.

Start at `engine.Simulation`. The model reads no clock and does no I/O, and a seed decides all of
its randomness. Times are seconds since the epoch, as in `heliostat.model`.
"""
