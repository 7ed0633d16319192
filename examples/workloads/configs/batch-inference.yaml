# For ../batch-inference.yaml. Prices are examples, per host and hour.
cluster_name: batch-inference
max_workers: 100
upscaling_speed: 1000
head_node_type: head
provider:
  type: process
  heliostat:
    prices: {head: 0.19, cpu-16: 0.77, a10g-1: 1.21, a10g-4: 5.67}
available_node_types:
  head:
    resources: {CPU: 0}
  cpu-16:
    resources: {CPU: 16, memory: 68719476736}  # 64 GiB
    max_workers: 20
  a10g-1:
    resources: {CPU: 8, GPU: 1, memory: 34359738368}  # 32 GiB
    max_workers: 48
  a10g-4:
    resources: {CPU: 48, GPU: 4, memory: 206158430208}  # 192 GiB
    max_workers: 12
