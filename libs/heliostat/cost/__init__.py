"""What the cluster costs, and what for. Pure, so that the services and the simulator share it."""
