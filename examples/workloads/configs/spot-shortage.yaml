# For ../spot-shortage.yaml. Prices are examples, per host and hour.
cluster_name: spot-shortage
max_workers: 80
upscaling_speed: 1000
head_node_type: head
provider:
  type: process
  heliostat:
    prices: {head: 0.19, spot: 0.45, on-demand: 1.21}
available_node_types:
  head:
    resources: {CPU: 0}
  spot:
    resources: {CPU: 8, GPU: 1, memory: 34359738368}  # 32 GiB
    max_workers: 60
  on-demand:
    resources: {CPU: 8, GPU: 1, memory: 34359738368}  # 32 GiB
    max_workers: 60
