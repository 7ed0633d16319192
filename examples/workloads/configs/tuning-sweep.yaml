# For ../tuning-sweep.yaml. Prices are examples, per host and hour.
cluster_name: tuning-sweep
max_workers: 40
upscaling_speed: 1000
head_node_type: head
provider:
  type: process
  heliostat:
    prices: {head: 0.19, t4-1: 0.75, t4-4: 3.91}
available_node_types:
  head:
    resources: {CPU: 0}
  t4-1:
    resources: {CPU: 8, GPU: 1, memory: 34359738368}  # 32 GiB
    max_workers: 32
  t4-4:
    resources: {CPU: 48, GPU: 4, memory: 206158430208}  # 192 GiB
    max_workers: 8
