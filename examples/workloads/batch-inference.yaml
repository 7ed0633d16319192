version: 1
description: >
  Embedding jobs arrive at random. Each reads its shards on CPUs and scores every shard on one GPU.
duration: 8h
provider:
  boot: {median: 70s, p95: 2m}
  delete: 10s
  node_types:
    a10g-1: {boot: {median: 150s, p95: 4m}}
    a10g-4: {boot: {median: 150s, p95: 4m}}
work:
  - name: read
    resources: {CPU: 1, memory: 2Gi}
    per_hour: 1.5
    until: 7h
    count: [20, 120]
    runs: {median: 40s, p95: 90s}
  - name: score
    resources: {CPU: 3, GPU: 1, memory: 12Gi}
    after_each: read
    concurrency: 24
    runs: {median: 4m, p95: 7m}
