# Real Ray nodes as local processes. Resources are logical, so no GPU is needed.
cluster_name: example
max_workers: 4
idle_timeout_minutes: 1
head_node_type: head
provider:
  type: process
  heliostat:
    prices: {head: 0, small: 0.10, gpu: 1.20}
available_node_types:
  head:
    resources: {CPU: 0}
  small:
    resources: {CPU: 2}
    max_workers: 3
  gpu:
    resources: {CPU: 2, GPU: 1}
    max_workers: 1
