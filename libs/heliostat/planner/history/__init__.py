"""What the planner learns about each node type as the cluster runs."""
