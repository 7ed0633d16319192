"""A simulated Ray cluster: its nodes, its scheduler and its jobs."""
