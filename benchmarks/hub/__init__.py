"""The benchmarks of a hub: reports from many clusters, and queries over a long history."""
