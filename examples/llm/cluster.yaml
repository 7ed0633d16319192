# A cluster for serve.yaml. `heliostat llm fit` starts nothing, so any provider will do.
cluster_name: llm
max_workers: 8
head_node_type: head
provider:
  type: process
  heliostat:
    prices: {head: 0.20, l4: 0.80, h100: 40.00}
available_node_types:
  head:
    resources: {CPU: 2}
  l4:
    resources: {CPU: 4, GPU: 1, "accelerator_type:L4": 1}
    max_workers: 4
  h100:
    resources: {CPU: 96, GPU: 8, "accelerator_type:H100": 1}
    max_workers: 2
