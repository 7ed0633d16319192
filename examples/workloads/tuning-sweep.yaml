version: 1
description: >
  Two hyperparameter sweeps share a cluster. Each trial is a placement group with a fraction of a
  GPU, and early stopping makes their lengths very uneven.
duration: 8h
provider:
  boot: {median: 150s, p95: 4m}
  delete: 10s
work:
  - name: small-model
    kind: groups
    bundles: 1
    resources: {CPU: 2, GPU: 0.25, memory: 4Gi}
    count: 300
    concurrency: 48
    runs: {median: 6m, p95: 30m}
  - name: large-model
    kind: groups
    bundles: 1
    resources: {CPU: 4, GPU: 0.5, memory: 14Gi}
    at: 90m
    count: 120
    concurrency: 24
    runs: {median: 15m, p95: 1h}
  - name: final-fit
    kind: actors
    resources: {CPU: 8, GPU: 1, memory: 28Gi}
    after_all: large-model
    count: 3
    runs: 40m
