version: 1
description: >
  A steady stream of GPU jobs on spot machines, which are pre-empted now and then. For two hours
  there are almost none to be had.
duration: 8h
provider:
  boot: {median: 150s, p95: 4m}
  delete: 10s
  node_types:
    spot:
      preemptions_per_hour: 0.15
      notice: 2m
      capacity: 30
      capacity_changes:
        - {at: 2h, capacity: 4}
        - {at: 4h, capacity: 30}
work:
  - name: render
    resources: {CPU: 6, GPU: 1, memory: 20Gi}
    per_hour: 6
    until: 7h
    count: [4, 20]
    runs: {median: 12m, p95: 25m}
