# For chart-raycluster.yaml, in the same namespace:
#   helm install heliostat deploy/helm/heliostat -f examples/kuberay/chart-values.yaml
rayCluster:
  name: demo
image:
  repository: registry.example.com/heliostat # Your build of deploy/image.
gcs:
  tokenSecret: demo # The operator names it after the cluster.
policy:
  prices: {small: 0.10}
networkPolicy:
  scrapers:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
