# Has the Prometheus operator scrape the autoscaler sidecar of every Ray head pod in a namespace:
#
#   kubectl apply -n NAMESPACE -f deploy/kuberay/pod-monitor.yaml
#
# Add the labels that your Prometheus selects, such as `release: prometheus`. For the Helm chart,
# set `metrics.podMonitor.enabled` instead.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: heliostat
  labels: {app.kubernetes.io/name: heliostat}
spec:
  selector:
    matchLabels: {ray.io/node-type: head}
  podMetricsEndpoints:
    # KubeRay gives the sidecar no named port, so the container is chosen by its own name.
    - relabelings:
        - action: keep
          sourceLabels: [__meta_kubernetes_pod_container_name]
          regex: autoscaler
        # Change both ports if you set AUTOSCALER_METRIC_PORT. The second rule is for IPv6.
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_ip]
          regex: ([0-9.]+)
          replacement: $1:44217
          targetLabel: __address__
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_ip]
          regex: (.*:.*)
          replacement: "[$1]:44217"
          targetLabel: __address__
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_label_ray_io_cluster]
          targetLabel: ray_io_cluster
      # With Ray's token authentication, a scrape needs the cluster's token. KubeRay keeps it in a
      # Secret with the cluster's name, so such a cluster needs a PodMonitor of its own, with
      # `ray.io/cluster: CLUSTER` in the selector and:
      # authorization:
      #   credentials: {name: CLUSTER, key: auth_token}
