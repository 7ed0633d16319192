{{/* Each takes a list: the root context, and a service's name. */}}

{{- define "heliostat.podMetadata" -}}
{{- $values := (first .).Values -}}
labels: {{- merge (include "heliostat.labels" . | fromYaml) $values.podLabels | toYaml | nindent 2 }}
{{- with $values.podAnnotations }}
annotations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end -}}

{{- define "heliostat.podSettings" -}}
{{- $values := (first .).Values }}{{ $own := get $values (last .) | default dict -}}
enableServiceLinks: false
securityContext: {{- toYaml $values.podSecurityContext | nindent 2 }}
{{- with $values.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- with $values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $field := list "nodeSelector" "tolerations" "affinity" }}
{{- with get $own $field | default (get $values $field) }}
{{ $field }}: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
{{- end -}}

{{/* This one takes only the root context. */}}
{{- define "heliostat.containerSettings" -}}
image: {{ include "heliostat.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext: {{- toYaml .Values.securityContext | nindent 2 }}
command: [heliostat]
{{- end -}}

{{- define "heliostat.args" -}}
{{- $root := first . }}{{ $service := last . }}{{ $values := $root.Values }}
{{- $name := include "heliostat.name" $root }}
{{- $ports := include "heliostat.ports" $root | fromYaml }}
{{- $cluster := include "heliostat.clusterName" $root }}
{{- $namespace := include "heliostat.clusterNamespace" $root -}}
- serve
- {{ $service }}
- --listen=0.0.0.0:{{ get $ports $service }}
- --health-listen=0.0.0.0:{{ include "heliostat.healthPort" $root }}
- --logging-level={{ $values.logLevel }}
{{- range get (include "heliostat.peers" $root | fromYaml) $service }}
- --{{ . }}-address={{ $name }}-{{ . }}:{{ get $ports . }}
{{- end }}
{{- if eq $service "state" }}
{{- $head := printf "%s-head-svc.%s.svc.cluster.local:6379" $cluster $namespace }}
- {{ printf "--gcs-address=%s" ($values.gcs.address | default $head) | quote }}
{{- else if eq $service "autoscaler" }}
- --lease={{ $root.Release.Namespace }}/{{ $name }}-autoscaler
{{- if $values.metrics.enabled }}
- --monitor-ip=$(POD_IP)
{{- end }}
{{- else }}
- --state-dir=/var/lib/heliostat
{{- end }}
{{- if eq $service "instances" }}
- --raycluster={{ $namespace }}/{{ $cluster }}
{{- if $values.policy }}
- --policy=/etc/heliostat/policy/policy.yaml
{{- end }}
{{- end }}
{{- if eq $service "telemetry" }}
{{- with $values.llm.dashboardAddress }}
- {{ printf "--dashboard-address=%s" . | quote }}
{{- end }}
{{- if $values.llm.writeUsageTags }}
- --write-usage-tags
{{- end }}
{{- end }}
{{- end -}}

{{/* What a command that is run with `kubectl exec` can reach from this pod. */}}
{{- define "heliostat.commandEnv" -}}
{{- $root := first . }}{{ $service := last . }}{{ $name := include "heliostat.name" $root }}
{{- $ports := include "heliostat.ports" $root | fromYaml }}
{{- $peers := get (include "heliostat.peers" $root | fromYaml) $service }}
{{- range $asked := list "autoscaler" "state" "telemetry" }}
{{- if or (eq $asked $service) (has $asked $peers) (not $root.Values.networkPolicy.enabled) }}
{{- $host := eq $asked $service | ternary "127.0.0.1" (printf "%s-%s" $name $asked) }}
- {name: HELIOSTAT_{{ upper $asked }}_ADDRESS, value: "{{ $host }}:{{ get $ports $asked }}"}
{{- end }}
{{- end }}
{{- if ne $service "autoscaler" }}
- {name: HELIOSTAT_AUTOSCALER_DEPLOYMENT, value: "{{ $root.Release.Namespace }}/{{ $name }}-autoscaler"}
{{- end }}
{{- if has $service (list "autoscaler" "instances") }}
- name: HELIOSTAT_RAYCLUSTER
  value: "{{ include "heliostat.clusterNamespace" $root }}/{{ include "heliostat.clusterName" $root }}"
{{- if $root.Values.policy }}
- {name: HELIOSTAT_CHART_POLICY, value: /etc/heliostat/policy/policy.yaml}
{{- end }}
{{- end }}
{{- end -}}

{{- define "heliostat.env" -}}
{{- $values := (first .).Values }}{{ $service := last . -}}
- {name: HELIOSTAT_TOKEN_FILE, value: /etc/heliostat/token/token}
- {name: HELIOSTAT_READ_TOKEN_FILE, value: /etc/heliostat/read-token/token}
{{- if and (eq $service "telemetry") ($values.reportTo).address }}
{{- include "heliostat.reportingEnv" (first .) }}
{{- end }}
{{- include "heliostat.commandEnv" . }}
{{- if include "heliostat.tlsSecret" (first .) }}
- {name: HELIOSTAT_TLS_CERT, value: /etc/heliostat/tls/tls.crt}
- {name: HELIOSTAT_TLS_KEY, value: /etc/heliostat/tls/tls.key}
- {name: HELIOSTAT_TLS_CA, value: /etc/heliostat/tls/ca.crt}
{{- end }}
{{- if has $service (list "state" "instances") }}
- {name: HELIOSTAT_MODE, value: {{ $values.mode }}}
{{- end }}
{{- if and (eq $service "autoscaler") $values.metrics.enabled }}
- {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
- {name: AUTOSCALER_METRIC_PORT, value: "{{ $values.metrics.port }}"}
{{- if or $values.gcs.tokenSecret $values.gcs.kubernetesAuth }}
{{- /* Ray guards its metrics, so ours need a token too. */}}
- {name: RAY_AUTH_MODE, value: token}
{{- end }}
{{- end }}
{{- if include "heliostat.callsRay" . }}
{{- if and $values.gcs.tokenSecret $values.gcs.kubernetesAuth }}
{{- fail "set either gcs.tokenSecret or gcs.kubernetesAuth, not both" }}
{{- else if or $values.gcs.tokenSecret $values.gcs.kubernetesAuth }}
- {name: RAY_AUTH_TOKEN_PATH, value: /etc/heliostat/gcs-token/token}
{{- end }}
{{- if and (eq $service "state") $values.gcs.tlsSecret }}
- {name: RAY_USE_TLS, value: "1"}
- {name: RAY_TLS_SERVER_CERT, value: /etc/heliostat/gcs-tls/tls.crt}
- {name: RAY_TLS_SERVER_KEY, value: /etc/heliostat/gcs-tls/tls.key}
- {name: RAY_TLS_CA_CERT, value: /etc/heliostat/gcs-tls/ca.crt}
{{- end }}
{{- end }}
{{- end -}}

{{/* This one takes only the root context. */}}
{{- define "heliostat.reportingEnv" -}}
{{- $hub := .Values.reportTo }}
{{- if and (not $hub.tokenSecret) (ne (include "heliostat.clusterNamespace" .) .Release.Namespace) }}
{{- fail "a hub lets a service account report only for its own namespace: install this release in rayCluster.namespace, or set reportTo.tokenSecret" }}
{{- end }}
{{- if and $hub.plaintext $hub.ca }}
{{- fail "set either reportTo.ca or reportTo.plaintext, not both" }}
{{- end }}
- {name: HELIOSTAT_HUB, value: {{ quote $hub.address }}}
- {name: HELIOSTAT_HUB_TOKEN_FILE, value: /etc/heliostat/hub-token/token}
{{- with $hub.ca }}
- {name: HELIOSTAT_HUB_CA, value: {{ quote . }}}
{{- end }}
{{- if $hub.plaintext }}
- {name: HELIOSTAT_HUB_PLAINTEXT, value: "true"}
{{- end }}
{{- end -}}

{{/*
The read-only volumes by name. Each is mounted whole, so that changes reach the pod. A kubelet does
not start a pod until a Secret has all of its `items`, which makes the pods wait for the Job.
*/}}
{{- define "heliostat.files" -}}
{{- $root := first . }}{{ $service := last . }}{{ $values := $root.Values -}}
token:
  secret:
    secretName: {{ include "heliostat.tokenSecret" $root | quote }}
    items: [{key: {{ quote $values.token.key }}, path: token}]
read-token:
  secret:
    secretName: {{ include "heliostat.readTokenSecret" $root | quote }}
    items: [{key: {{ include "heliostat.readTokenKey" $root | quote }}, path: token}]
{{- with include "heliostat.tlsSecret" $root }}
tls:
  secret:
    secretName: {{ quote . }}
    items: [{key: tls.crt, path: tls.crt}, {key: tls.key, path: tls.key}, {key: ca.crt, path: ca.crt}]
{{- end }}
{{- if and (has $service (list "autoscaler" "instances")) $values.policy }}
policy:
  configMap: {name: {{ include "heliostat.name" $root }}-policy}
{{- end }}
{{- if eq $service "hub" }}
settings:
  configMap: {name: {{ include "heliostat.name" $root }}-hub}
{{- with $values.hub.readers.existingSecret }}
readers:
  secret:
    secretName: {{ quote . }}
    items: [{key: {{ quote $values.hub.readers.key }}, path: readers.yaml}]
{{- end }}
{{- end }}
{{- if include "heliostat.hasHubAccount" . }}
hub-token:
  projected:
    sources: [{serviceAccountToken: {audience: heliostat-hub, path: token}}]
{{- else if and (eq $service "telemetry") ($values.reportTo).address }}
hub-token:
  secret:
    secretName: {{ quote $values.reportTo.tokenSecret }}
    items: [{key: {{ $values.reportTo.tokenKey | default "token" | quote }}, path: token}]
    # A fault in the settings for a hub must not keep the pod from starting.
    optional: true
{{- end }}
{{- if include "heliostat.callsRay" . }}
{{- if $values.gcs.tokenSecret }}
gcs-token:
  secret:
    secretName: {{ quote $values.gcs.tokenSecret }}
    items: [{key: {{ quote $values.gcs.tokenKey }}, path: token}]
{{- else if $values.gcs.kubernetesAuth }}
gcs-token:
  projected:
    sources: [{serviceAccountToken: {path: token}}]
{{- end }}
{{- if and (eq $service "state") $values.gcs.tlsSecret }}
gcs-tls:
  secret: {secretName: {{ quote $values.gcs.tlsSecret }}}
{{- end }}
{{- end }}
{{- end -}}
