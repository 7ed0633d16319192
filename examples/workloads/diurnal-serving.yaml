version: 1
description: >
  A day of online serving. Replicas follow the traffic, which is low at night and peaks in the
  afternoon.
duration: 24h
provider:
  boot: {median: 70s, p95: 2m}
  delete: 10s
  node_types:
    l4-1: {boot: {median: 3m, p95: 5m}}
    l4-4: {boot: {median: 3m, p95: 5m}}
work:
  - name: chat-model
    kind: replicas
    resources: {CPU: 6, GPU: 1, memory: 24Gi}
    every: 2h
    levels: [5, 3, 3, 6, 14, 22, 24, 26, 22, 16, 12, 8]
    noise: 0.08
  - name: embedder
    kind: replicas
    resources: {CPU: 2, GPU: 0.5, memory: 6Gi}
    every: 2h
    levels: [2, 2, 2, 4, 8, 12, 12, 12, 10, 8, 6, 4]
    noise: 0.1
  - name: gateway
    kind: replicas
    resources: {CPU: 2, memory: 3Gi}
    every: 2h
    levels: [8, 6, 6, 12, 30, 44, 48, 50, 44, 32, 24, 14]
    noise: 0.1
