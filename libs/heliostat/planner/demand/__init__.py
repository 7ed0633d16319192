"""What needs room, in the order in which it is served."""
