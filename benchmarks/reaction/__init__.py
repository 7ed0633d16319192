"""The time from task submit to the provider call, for Heliostat and for stock Ray."""
