"""Recordings of a real cluster's load, and their replay as a workload."""
