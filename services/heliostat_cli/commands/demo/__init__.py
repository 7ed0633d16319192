"""`heliostat demo`: a private Ray cluster, the four services and a real workload."""
