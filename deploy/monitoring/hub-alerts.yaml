# Prometheus rules for a hub. An alert about a cluster also has the cluster's namespace and team as
# `namespace` and `team`, by which Alertmanager often routes.
groups:
  - name: heliostat-hub-clusters
    rules:
      - alert: HeliostatClusterUnhealthy
        expr: >-
          max by (ray_cluster_namespace, ray_cluster, ray_cluster_uid, ray_owner, ray_team) (
            heliostat_hub_cluster_condition{condition="unhealthy"}
          )
        for: 5m
        labels:
          severity: critical
          namespace: "{{ $labels.ray_cluster_namespace }}"
          team: "{{ $labels.ray_team }}"
        annotations:
          summary: >-
            {{ with $labels.ray_cluster_namespace }}{{ . }}/{{ end }}{{ $labels.ray_cluster }}:
            Heliostat cannot scale the cluster
          description: "`heliostat status --cluster {{ $labels.ray_cluster_uid }}` names the cause."
      - alert: HeliostatClusterStuck
        expr: >-
          max by (ray_cluster_namespace, ray_cluster, ray_cluster_uid, ray_owner, ray_team) (
            heliostat_hub_cluster_condition{condition="stuck"}
          )
        for: 5m
        labels:
          severity: warning
          namespace: "{{ $labels.ray_cluster_namespace }}"
          team: "{{ $labels.ray_team }}"
        annotations:
          summary: >-
            {{ with $labels.ray_cluster_namespace }}{{ . }}/{{ end }}{{ $labels.ray_cluster }}:
            work has waited for a long time, and no node is on its way
          description: "`heliostat why --cluster {{ $labels.ray_cluster_uid }}` says what is in the way."
      # Only for a cluster that has reported since the hub started, since a job that ended while the
      # hub was down could not say goodbye. It stops after 6 hours, since a cluster may never return.
      - alert: HeliostatClusterSilent
        expr: >-
          max by (ray_cluster_namespace, ray_cluster, ray_cluster_uid, ray_owner, ray_team) (
            heliostat_hub_cluster_seconds_since_report < 6 * 3600
            and ignoring (condition) heliostat_hub_cluster_condition{condition="silent"}
            and heliostat_hub_cluster_seconds_since_report
              < on (job, instance) group_left () heliostat_hub_uptime_seconds
            unless on (job, namespace) ALERTS{alertname="HeliostatHubHearsNothing"}
          )
        for: 10m
        labels:
          severity: warning
          namespace: "{{ $labels.ray_cluster_namespace }}"
          team: "{{ $labels.ray_team }}"
        annotations:
          summary: >-
            {{ with $labels.ray_cluster_namespace }}{{ . }}/{{ end }}{{ $labels.ray_cluster }}:
            no report for {{ $value | humanizeDuration }}, and the cluster did not say goodbye
          description: >-
            If the cluster still runs, its Heliostat has died or cannot reach the hub, and its costs
            are missing from the hub.
  - name: heliostat-hub-budgets
    rules:
      - alert: HeliostatBudgetSpent
        expr: max by (ray_team) (heliostat_hub_team_spent / heliostat_hub_team_budget) >= 1
        for: 5m
        labels: {severity: warning, team: "{{ $labels.ray_team }}"}
        annotations:
          summary: >-
            The team {{ $labels.ray_team }} has spent {{ $value | humanizePercentage }} of its budget
            for the month
          description: Nothing is stopped. `heliostat cost --by team` shows the costs.
      - alert: HeliostatBudgetForecast
        expr: >-
          max by (ray_team) (
            heliostat_hub_team_forecast / heliostat_hub_team_budget > 1
            and heliostat_hub_team_spent < heliostat_hub_team_budget
          )
        for: 1h
        labels: {severity: info, team: "{{ $labels.ray_team }}"}
        annotations:
          summary: >-
            The team {{ $labels.ray_team }} is on course to spend {{ $value | humanizePercentage }}
            of its budget for the month
          description: The forecast repeats the last 7 days. `heliostat savings` shows what to cut.
  - name: heliostat-hub
    rules:
      # The second part is for a Prometheus that has never been able to scrape the hub.
      - alert: HeliostatHubDown
        expr: >-
          max by (job, namespace) (max_over_time(heliostat_hub_uptime_seconds[1d]))
          unless max by (job, namespace) (heliostat_hub_uptime_seconds)
          or on () absent(heliostat_hub_uptime_seconds)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The hub does not answer scrapes, so none of its other alerts can fire
          description: Clusters scale as usual, and send what the hub missed when it is back.
      # Jobs that ended while the hub was down are silent too. So a cluster counts only if it has
      # reported since the hub started, or belongs to a RayService, which does not end by itself.
      - alert: HeliostatHubHearsNothing
        expr: >-
          count by (job, namespace) (
            heliostat_hub_cluster_seconds_since_report < 6 * 3600
              < on (job, instance) group_left () heliostat_hub_uptime_seconds
            or heliostat_hub_cluster_seconds_since_report{ray_owner=~"RayService/.+"} < 6 * 3600
          ) >= 3
          unless sum by (job, namespace) (heliostat_hub_clusters{condition!="silent"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} clusters have stopped reporting to the hub, and no other reports"
          description: Check the hub's certificate, its network policy and its log.
      - alert: HeliostatHubCannotStore
        expr: sum by (job, namespace) (rate(heliostat_hub_reports_total{result="failed"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The hub fails to store reports, and may miss the last costs of clusters that end
          description: >-
            If the disk is the cause, `heliostat status --all-clusters` says so. Otherwise the hub is
            too busy.
      - alert: HeliostatHubRefusesReports
        expr: >-
          sum by (job, namespace, result) (
            rate(heliostat_hub_reports_total{result=~"invalid|denied|over_limit"}[5m])
          ) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The hub keeps refusing reports as {{ $labels.result }}
          description: "`heliostat status` in a cluster that is refused gives the hub's words."
      - alert: HeliostatHubOverloaded
        expr: >-
          max by (job, namespace) (rate(heliostat_hub_database_busy_seconds_total[5m])) > 0.7
          or max by (job, namespace) (
            rate(process_cpu_seconds_total[5m]) and heliostat_hub_uptime_seconds
          ) > 0.7
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The hub is busy {{ $value | humanizePercentage }} of the time
          description: >-
            Raise `--report-interval`, give the hub a faster disk, or move some namespaces to a
            second hub.
      - alert: HeliostatHubTooManyClusters
        expr: max by (job, namespace) (heliostat_hub_clusters_without_metrics) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} clusters are past the hub's limit on series, and raise no alerts"
          description: Move some namespaces to a second hub.
      - alert: HeliostatHubDiskFilling
        expr: >-
          min by (job, namespace) (
            heliostat_hub_disk_free_bytes
            / (heliostat_hub_disk_free_bytes + heliostat_hub_database_bytes)
          ) < 0.25
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Only {{ $value | humanizePercentage }} of the hub's disk is free
          description: Give the hub a larger volume, or lower `--history-events`.
      - alert: HeliostatHubProblems
        expr: max by (job, namespace) (heliostat_hub_problems) > 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: The hub has a problem, such as a budgets file that it cannot read
          description: "`heliostat status --all-clusters` names it."
