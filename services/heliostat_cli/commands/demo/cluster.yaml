cluster_name: demo
max_workers: 5
idle_timeout_minutes: 0.1
head_node_type: head
provider:
  type: process
  heliostat:
    prices: {small: 0.10, large: 0.45, gpu: 1.20}
available_node_types:
  head: {resources: {CPU: 0}}
  small: {resources: {CPU: 2}, max_workers: 3}
  large: {resources: {CPU: 8}, max_workers: 1}
  gpu: {resources: {CPU: 2, GPU: 1}, max_workers: 1}
