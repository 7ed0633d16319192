# For ../training-gangs.yaml. Prices are examples, per host and hour.
cluster_name: training-gangs
max_workers: 40
upscaling_speed: 1000
head_node_type: head
provider:
  type: process
  heliostat:
    prices: {head: 0.19, a100-1: 3.67, a100-2: 7.35, a100-8: 29.39}
available_node_types:
  head:
    resources: {CPU: 0}
  a100-1:
    resources: {CPU: 12, GPU: 1, memory: 91268055040}  # 85 GiB
    max_workers: 16
  a100-2:
    resources: {CPU: 24, GPU: 2, memory: 182536110080}  # 170 GiB
    max_workers: 8
  a100-8:
    resources: {CPU: 96, GPU: 8, memory: 730144440320}  # 680 GiB
    max_workers: 12
