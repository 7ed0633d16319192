# Prometheus rules for a hub. An alert about a cluster also has the cluster's namespace and team as
# `namespace` and `team`, by which Alertmanager often routes.
groups:
  - name: heliostat-hub-clusters
    rules:
      - alert: HeliostatClusterUnhealthy
        expr: >-
          max by (@BY@) (
            heliostat_hub_cluster_condition{condition="unhealthy"}
          )
        for: 5m
        labels:
          severity: critical
          @ROUTE@
        annotations:
          summary: >-
            @NAME@:
            Heliostat cannot scale the cluster
          description: "`heliostat status --cluster {{ $labels.ray_cluster_uid }}` names the cause."
      - alert: HeliostatClusterStuck
        expr: >-
          max by (@BY@) (
            heliostat_hub_cluster_condition{condition="stuck"}
          )
        for: 5m
        labels:
          severity: warning
          @ROUTE@
        annotations:
          summary: >-
            @NAME@:
            work has waited for a long time, and no node is on its way
          description: "`heliostat why --cluster {{ $labels.ray_cluster_uid }}` says what is in the way."
      # Only for a cluster that has reported since the hub started, since a job that ended while the
      # hub was down could not say goodbye. It stops after 6 hours, since a cluster may never return.
      - alert: HeliostatClusterSilent
        expr: >-
          max by (@BY@) (
            heliostat_hub_cluster_seconds_since_report < 6 * 3600
            and ignoring (condition) heliostat_hub_cluster_condition{condition="silent"}
            and heliostat_hub_cluster_seconds_since_report
              < on (job, instance) group_left () heliostat_hub_uptime_seconds
          ) unless on () ALERTS{alertname="HeliostatHubHearsNothing"}
        for: 10m
        labels:
          severity: warning
          @ROUTE@
        annotations:
          summary: >-
            @NAME@:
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
      - alert: HeliostatHubHearsNothing
        expr: >-
          max by (job, namespace) (heliostat_hub_clusters{condition="silent"}) >= 3
          unless max by (job, namespace) (heliostat_hub_clusters{condition!="silent"}) > 0
          and on (job, namespace) heliostat_hub_clusters
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: All {{ $value }} clusters of the hub are silent
          description: Check the hub's certificate, its network policy and its log.
