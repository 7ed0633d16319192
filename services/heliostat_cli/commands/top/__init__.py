"""`heliostat top`: the live view."""
