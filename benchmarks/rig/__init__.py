"""What the benchmarks on real Ray share: one cluster and one workload for every autoscaler."""
