# A hub, and the admission policy that has new RayClusters report to it:
#   helm install heliostat deploy/helm/heliostat -n heliostat --create-namespace -f examples/kuberay/hub-values.yaml
#   kubectl label namespace vision heliostat/hub=heliostat
image:
  repository: registry.example.com/heliostat # Your build of deploy/image.
hub:
  enabled: true
  # Defaults for every cluster. A cluster's own policy comes first.
  policy:
    rates:
      accelerators: {H100: 2.50, A100: 1.40}
  budgets:
    monthly: {vision: 12000, speech: 4500}
  # Where the API server has no MutatingAdmissionPolicy, follow hub-raycluster.yaml instead:
  # admissionPolicy: {enabled: false}
networkPolicy:
  scrapers:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
