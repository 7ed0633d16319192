"""A simulated Ray cluster: its nodes, its scheduler and its jobs.

It is simpler than Ray in these ways:

- There is one queue with a perfect view, and workers start at once. There is no data locality or
  node affinity, and only Serve replicas use SPREAD.
- A default actor does not need a CPU in order to be scheduled.
- Work never gets stuck on a node whose free GPU share is split over devices.
- A placement group is retried at once, and the work inside it is not modelled.
- Serve's own compaction is not modelled, nor how Ray Train and Ray Data react to a drain.
- Queues are reported late and cut short, as in Ray, but nodes show at once.
- Retries have no limit, and lost objects are not rebuilt.
"""
