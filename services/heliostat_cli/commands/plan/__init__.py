"""`heliostat plan`: the plan for a config and a snapshot."""
