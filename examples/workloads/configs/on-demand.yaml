# For ../spot-shortage.yaml: the same cluster without spot machines.
cluster_name: on-demand
max_workers: 80
upscaling_speed: 1000
head_node_type: head
provider:
  type: process
  heliostat:
    prices: {head: 0.19, on-demand: 1.21}
available_node_types:
  head:
    resources: {CPU: 0}
  on-demand:
    resources: {CPU: 8, GPU: 1, memory: 34359738368}  # 32 GiB
    max_workers: 60
