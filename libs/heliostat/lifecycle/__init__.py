"""The life of an instance, as pure functions: a fleet goes in, and a `FleetUpdate` comes out.

`admit` records a plan. `reconcile` makes the records follow what the provider and Ray report, and
returns the change to ask of the provider. `drains` records Ray's answer to a drain.

The provider is the truth: machines and launches without a record are adopted. A provider is given
an absolute count, on condition that nothing has changed since it was read, and a plan is applied
once for each `request_id`. So nothing is bought twice. A launch that takes the place of a draining
node stays QUEUED until that node is dead, so no maximum is passed.
"""
