# A Ray cluster on Vertex AI. To see the request, with no account:
#   heliostat cluster create --file examples/vertex/cluster.yaml \
#     --project my-project --location us-central1 --dry-run
# To resize the cluster, edit the counts and give this file to `heliostat cluster update`.
cluster_name: example
ray_version: "2.47"
head_node_type:
  machine_type: n1-standard-16
worker_node_types:
  # These have the head's machine, so they share its pool, and can later go to 0.
  - machine_type: n1-standard-16
    node_count: 2
  - machine_type: g2-standard-24
    accelerator_type: NVIDIA_L4
    accelerator_count: 2
    boot_disk_size_gb: 500
    node_count: 1
labels:
  team: ml
