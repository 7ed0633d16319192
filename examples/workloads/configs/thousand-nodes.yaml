# For ../thousand-nodes.yaml. Prices are examples, per host and hour.
cluster_name: thousand-nodes
max_workers: 2500
upscaling_speed: 1000
head_node_type: head
provider:
  type: process
  heliostat:
    prices: {head: 0.19, cpu-spot: 0.30, cpu: 0.77, memory: 1.01, l4: 0.98, a100-8: 29.39}
available_node_types:
  head:
    resources: {CPU: 0}
  cpu-spot:
    resources: {CPU: 16, memory: 68719476736}  # 64 GiB
    labels: {pool: cpu}
    max_workers: 400
  cpu:
    resources: {CPU: 16, memory: 68719476736}  # 64 GiB
    labels: {pool: cpu}
    max_workers: 1200
  memory:
    resources: {CPU: 16, memory: 137438953472}  # 128 GiB
    labels: {pool: cpu}
    max_workers: 300
  l4:
    resources: {CPU: 8, GPU: 1, memory: 34359738368}  # 32 GiB
    labels: {pool: l4}
    max_workers: 900
  a100-8:
    resources: {CPU: 96, GPU: 8, memory: 730144440320}  # 680 GiB
    labels: {pool: a100}
    max_workers: 80
