"""The life of an instance, as pure functions: a fleet goes in, and a `FleetUpdate` comes out.

`admit` records a plan. `reconcile` makes the records follow what the provider and Ray report, and
returns the change to ask of the provider. `drains` records Ray's answer to a drain.
"""
