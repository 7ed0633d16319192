# Generated from deploy/monitoring/alerts.yaml by `make generate`.
# The alerts, for the Prometheus operator. They cover every cluster that a Prometheus scrapes, so
# apply them once. Add the labels that your Prometheus selects, such as `release: prometheus`.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: heliostat
  labels: {app.kubernetes.io/name: heliostat}
spec:
  # Prometheus rules for Heliostat. `max by` merges an autoscaler with its standby.
  groups:
    - name: heliostat
      rules:
        - alert: HeliostatLoopStalled
          expr: min by (SessionName) (heliostat_seconds_since_good_round) > 60
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: No round has succeeded for {{ $value | humanizeDuration }}, so nothing scales
            description: "`heliostat status` names the cause."
        - alert: HeliostatMetricsMissing
          expr: >-
            max by (SessionName) (
              max_over_time(heliostat_seconds_since_good_round{SessionName!=""}[6h])
            ) unless max by (SessionName) (heliostat_seconds_since_good_round)
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: The Heliostat of {{ $labels.SessionName }} has stopped answering scrapes
            description: Unless its cluster has ended, look for a sidecar that ran out of memory.
        - alert: HeliostatNothingScaling
          expr: max by (SessionName) (heliostat_shadow_other_autoscaler_up) == 0
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: Nothing scales {{ $labels.SessionName }}
            description: Heliostat is in shadow mode, and no other autoscaler is reporting.
        - alert: HeliostatDemandWaiting
          expr: >-
            sum by (SessionName) (
              max by (SessionName, kind, code) (heliostat_unmet_demand{kind!="spare"})
            ) > 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "{{ $value }} requests have had no node on the way for 15 minutes"
            description: "`heliostat why` says what is in the way."
        - alert: HeliostatNotActing
          expr: >-
            max by (SessionName) (heliostat_planned_hosts) > 0
            and min by (SessionName) (heliostat_paused + heliostat_excluded) > 0
            unless max by (SessionName) (heliostat_mode{mode="shadow"}) > 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: Work has needed {{ $value }} more hosts for 15 minutes, and none is launched
            description: Heliostat is paused, or another autoscaler holds the cluster.
        - alert: HeliostatLaunchesFailing
          expr: max by (SessionName, NodeType) (heliostat_launch_failures_in_a_row) >= 3
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.NodeType }} has failed to launch {{ $value }} times in a row"
            description: "`heliostat status` has the provider's own words."
