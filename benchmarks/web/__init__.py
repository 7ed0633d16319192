"""The time that each page of `heliostat ui` takes, on a large hub and on a large cluster."""
