version: 1
description: >
  An hourly video pipeline: decoding on CPUs feeds a GPU model, and a few memory-hungry tasks merge
  the results. One coordinator lives throughout.
duration: 6h
provider:
  boot: {median: 70s, p95: 2m}
  delete: 10s
  node_types:
    l4: {boot: {median: 150s, p95: 4m}}
work:
  - name: coordinator
    kind: actors
    resources: {CPU: 2, memory: 4Gi}
    runs: 6h
  - name: decode
    resources: {CPU: 4, memory: 6Gi}
    every: 1h
    count: [120, 240]
    concurrency: 80
    runs: {median: 3m, p95: 6m}
    objects: 2m
  - name: detect
    resources: {CPU: 2, GPU: 1, memory: 10Gi}
    after_each: decode
    concurrency: 16
    runs: {median: 80s, p95: 150s}
  - name: merge
    resources: {CPU: 2, memory: 48Gi}
    after_all: detect
    count: 6
    runs: {median: 5m, p95: 8m}
