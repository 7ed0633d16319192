# For ../cpu-gpu-pipeline.yaml. Prices are examples, per host and hour.
cluster_name: cpu-gpu-pipeline
max_workers: 80
upscaling_speed: 1000
head_node_type: head
provider:
  type: process
  heliostat:
    prices: {head: 0.19, compute-32: 1.36, general-16: 0.77, memory-16: 1.01, l4: 0.98}
available_node_types:
  head:
    resources: {CPU: 0}
  compute-32:
    resources: {CPU: 32, memory: 68719476736}  # 64 GiB
    max_workers: 20
  general-16:
    resources: {CPU: 16, memory: 68719476736}  # 64 GiB
    max_workers: 30
  memory-16:
    resources: {CPU: 16, memory: 137438953472}  # 128 GiB
    max_workers: 10
  l4:
    resources: {CPU: 8, GPU: 1, memory: 34359738368}  # 32 GiB
    max_workers: 20
