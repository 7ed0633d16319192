# A left-over actor keeps the A100. A service holds one of the two T4s, so training waits.
cluster_name: demo
max_workers: 7
idle_timeout_minutes: 0.25
head_node_type: head
provider:
  type: process
  heliostat:
    prices: {head: 0.10, small: 0.20, large: 0.80, gpu-t4: 0.55, gpu-a100: 3.70}
available_node_types:
  head: {resources: {CPU: 0}}
  small: {resources: {CPU: 4}, max_workers: 3}
  large: {resources: {CPU: 16}, max_workers: 1}
  gpu-t4: {resources: {CPU: 2, GPU: 1, "accelerator_type:T4": 1}, max_workers: 2}
  gpu-a100: {resources: {CPU: 2, GPU: 1, "accelerator_type:A100": 1}, max_workers: 1}
