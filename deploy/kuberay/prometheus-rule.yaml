# Generated from deploy/monitoring/alerts.yaml by `make generate`.
# The alerts, for the Prometheus operator. They cover every cluster that a Prometheus scrapes, so
# apply them once. Add the labels that your Prometheus selects, such as `release: prometheus`.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: heliostat
  labels: {app.kubernetes.io/name: heliostat}
spec:
  # Prometheus rules for each cluster's own Heliostat. `max by` merges an autoscaler with its standby.
  # Each alert also has its cluster's namespace as `namespace`, by which Alertmanager often routes.
  groups:
    - name: heliostat
      rules:
        - alert: HeliostatLoopStalled
          expr: >-
            min by (ray_cluster_namespace, ray_cluster, SessionName) (
              heliostat_seconds_since_good_round
            ) > 60
          for: 2m
          labels: {severity: critical, namespace: "{{ $labels.ray_cluster_namespace }}"}
          annotations:
            summary: >-
              {{ with $labels.ray_cluster_namespace }}{{ . }}/{{ end -}}
              {{ or $labels.ray_cluster $labels.SessionName }}:
              no round has succeeded for {{ $value | humanizeDuration }}, so nothing scales
            description: "`heliostat status` names the cause."
        # A cluster that has ended has no metrics either. So this needs a sign that the cluster lives:
        # Heliostat's pod is still a target, or Ray's nodes report and no other autoscaler does.
        - alert: HeliostatMetricsMissing
          expr: >-
            max by (ray_cluster_namespace, ray_cluster, SessionName) (
              max_over_time(heliostat_seconds_since_good_round{SessionName!="", pod!=""}[1d])
                and on (job, instance, pod) up == 0
              or
              max_over_time(heliostat_seconds_since_good_round{SessionName!=""}[1d])
                and on (SessionName) ray_node_cpu_count
                unless on (SessionName) autoscaler_update_time_seconds_count
            ) unless on (SessionName) heliostat_seconds_since_good_round
          for: 5m
          labels: {severity: warning, namespace: "{{ $labels.ray_cluster_namespace }}"}
          annotations:
            summary: >-
              {{ with $labels.ray_cluster_namespace }}{{ . }}/{{ end -}}
              {{ or $labels.ray_cluster $labels.SessionName }}:
              Heliostat has stopped answering scrapes, and the cluster has not ended
            description: Look for an autoscaler container that ran out of memory.
        - alert: HeliostatNothingScaling
          expr: >-
            max by (ray_cluster_namespace, ray_cluster, SessionName) (
              heliostat_shadow_other_autoscaler_up
            ) == 0
          for: 2m
          labels: {severity: critical, namespace: "{{ $labels.ray_cluster_namespace }}"}
          annotations:
            summary: >-
              {{ with $labels.ray_cluster_namespace }}{{ . }}/{{ end -}}
              {{ or $labels.ray_cluster $labels.SessionName }}:
              nothing scales the cluster
            description: Heliostat is in shadow mode, and no other autoscaler is reporting.
        - alert: HeliostatDemandWaiting
          expr: >-
            sum by (ray_cluster_namespace, ray_cluster, SessionName) (
              max by (ray_cluster_namespace, ray_cluster, SessionName, kind, code) (
                heliostat_unmet_demand{kind!="spare"}
              )
            ) > 0
          for: 15m
          labels: {severity: warning, namespace: "{{ $labels.ray_cluster_namespace }}"}
          annotations:
            summary: >-
              {{ with $labels.ray_cluster_namespace }}{{ . }}/{{ end -}}
              {{ or $labels.ray_cluster $labels.SessionName }}:
              {{ $value }} requests have had no node on the way for 15 minutes
            description: "`heliostat why` says what is in the way."
        - alert: HeliostatNotActing
          expr: >-
            max by (ray_cluster_namespace, ray_cluster, SessionName) (heliostat_planned_hosts) > 0
            and on (SessionName) min by (SessionName) (heliostat_paused + heliostat_excluded) > 0
            unless on (SessionName) heliostat_mode{mode="shadow"} > 0
          for: 15m
          labels: {severity: warning, namespace: "{{ $labels.ray_cluster_namespace }}"}
          annotations:
            summary: >-
              {{ with $labels.ray_cluster_namespace }}{{ . }}/{{ end -}}
              {{ or $labels.ray_cluster $labels.SessionName }}:
              work has needed {{ $value }} more hosts for 15 minutes, and none is launched
            description: Heliostat is paused, or another autoscaler holds the cluster.
        - alert: HeliostatLaunchesFailing
          expr: >-
            max by (ray_cluster_namespace, ray_cluster, SessionName, NodeType) (
              heliostat_launch_failures_in_a_row
            ) >= 3
          for: 5m
          labels: {severity: warning, namespace: "{{ $labels.ray_cluster_namespace }}"}
          annotations:
            summary: >-
              {{ with $labels.ray_cluster_namespace }}{{ . }}/{{ end -}}
              {{ or $labels.ray_cluster $labels.SessionName }}:
              {{ $labels.NodeType }} has failed to launch {{ $value }} times in a row
            description: "`heliostat status` has the provider's own words."
