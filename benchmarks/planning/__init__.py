"""The planner beside Ray's scheduler, with an independent referee for every plan."""
