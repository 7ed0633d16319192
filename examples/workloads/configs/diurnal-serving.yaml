# For ../diurnal-serving.yaml. Prices are examples, per host and hour.
cluster_name: diurnal-serving
max_workers: 80
upscaling_speed: 1000
head_node_type: head
provider:
  type: process
  heliostat:
    prices: {head: 0.19, cpu-8: 0.38, cpu-32: 1.54, l4-1: 0.98, l4-4: 4.60}
available_node_types:
  head:
    resources: {CPU: 0}
  cpu-8:
    resources: {CPU: 8, memory: 34359738368}  # 32 GiB
    max_workers: 20
  cpu-32:
    resources: {CPU: 32, memory: 137438953472}  # 128 GiB
    max_workers: 6
  l4-1:
    resources: {CPU: 8, GPU: 1, memory: 34359738368}  # 32 GiB
    max_workers: 40
  l4-4:
    resources: {CPU: 48, GPU: 4, memory: 206158430208}  # 192 GiB
    max_workers: 10
