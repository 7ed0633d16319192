version: 1
description: >
  A team's training jobs, each of which needs all of its workers at once: many small fine-tunes,
  some that take a whole machine, and a few that take four.
duration: 12h
provider:
  boot: {median: 4m, p95: 8m}
  delete: 30s
work:
  - name: fine-tune
    kind: groups
    bundles: 2
    resources: {CPU: 8, GPU: 1, memory: 64Gi}
    per_hour: 3
    until: 9h
    runs: {median: 25m, p95: 75m}
  - name: single-node
    kind: groups
    bundles: 8
    strategy: STRICT_PACK
    resources: {CPU: 10, GPU: 1, memory: 80Gi}
    per_hour: 0.8
    until: 9h
    runs: {median: 50m, p95: 2h}
  - name: multi-node
    kind: groups
    bundles: 4
    strategy: STRICT_SPREAD
    resources: {CPU: 88, GPU: 8, memory: 600Gi}
    at: 30m
    every: 4h
    runs: {median: 90m, p95: 150m}
