version: 1
description: >
  A day of a shared cluster that averages about 1,000 nodes: data jobs, batch inference, training
  and serving, each kept to its pool by a label, with part of it on spot machines.
duration: 24h
provider:
  boot: {median: 90s, p95: 3m}
  delete: 10s
  node_types:
    cpu-spot: {preemptions_per_hour: 0.05, capacity: 400}
    a100-8: {boot: {median: 4m, p95: 8m}}
work:
  - name: etl
    resources: {CPU: 8, memory: 24Gi}
    labels: {pool: cpu}
    per_hour: 9
    daily: [5, 4, 5, 8, 10, 10, 9, 7]
    count: [100, 500]
    runs: {median: 20m, p95: 50m}
  - name: features
    resources: {CPU: 4, memory: 28Gi}
    labels: {pool: cpu}
    every: 1h
    count: [300, 600]
    runs: {median: 12m, p95: 30m}
  - name: inference
    resources: {CPU: 6, GPU: 1, memory: 24Gi}
    labels: {pool: l4}
    per_hour: 6
    daily: [6, 5, 6, 9, 10, 10, 8, 7]
    count: [40, 160]
    runs: {median: 18m, p95: 40m}
  - name: training
    kind: groups
    bundles: 4
    strategy: STRICT_SPREAD
    resources: {CPU: 88, GPU: 8, memory: 600Gi}
    labels: {pool: a100}
    per_hour: 4
    runs: {median: 90m, p95: 4h}
  - name: serving
    kind: replicas
    resources: {CPU: 6, GPU: 1, memory: 20Gi}
    labels: {pool: l4}
    every: 3h
    levels: [60, 40, 80, 180, 220, 200, 150, 90]
    noise: 0.05
