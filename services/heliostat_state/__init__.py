"""The state service: what the cluster has and what it is waiting for."""
