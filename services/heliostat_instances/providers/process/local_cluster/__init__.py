"""Clusters on this machine: a real Ray head, and a Heliostat that scales it with local processes.

All state is in a cluster's `folder` and its processes, so whoever asked for it need not stay. A
detached `supervisor` runs the head and Heliostat, and keeps the `record`. Every process inherits a
mark, by which a deletion finds the `members`.
"""
