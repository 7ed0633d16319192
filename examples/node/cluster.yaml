# Machines that exist only as records, for clients to play with. From the repository's root:
#   PYTHONPATH=examples/node heliostat run --config examples/node/cluster.yaml
cluster_name: played
max_workers: 4
head_node_type: head
provider:
  type: external
  module: machines.Machines
  disable_node_updaters: true
  heliostat:
    prices: {small: 0.10, gpu: 1.20}
available_node_types:
  head:
    resources: {CPU: 0}
  small:
    resources: {CPU: 2}
    max_workers: 3
  gpu:
    resources: {CPU: 2, GPU: 1}
    max_workers: 1
