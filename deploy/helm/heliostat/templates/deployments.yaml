{{- if hasKey .Values.podLabels "ray.io/cluster" }}
{{- fail "podLabels must not have ray.io/cluster: the operator deletes pods by that label" }}
{{- end }}
{{- $name := include "heliostat.name" . }}
{{- $healthPort := include "heliostat.healthPort" . }}
{{- range $service, $port := include "heliostat.ports" . | fromYaml }}
{{- $it := list $ $service }}
{{- $own := get $.Values $service }}
{{- $files := include "heliostat.files" $it | fromYaml }}
{{- $callsKubernetes := has $service (list "autoscaler" "instances" "hub") }}
{{- $isHub := eq $service "hub" }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "heliostat.metadata" $it | nindent 2 }}
spec:
  {{- if eq $service "autoscaler" }}
  replicas: {{ $own.replicas }}
  {{- else }}
  # It has no election, so two must not run at once.
  replicas: 1
  strategy: {type: Recreate}
  {{- end }}
  selector:
    matchLabels: {{- include "heliostat.selector" $it | nindent 6 }}
  template:
    metadata: {{- include "heliostat.podMetadata" $it | nindent 6 }}
    spec:
      {{- if or $callsKubernetes (include "heliostat.hasHubAccount" $it) (and (include "heliostat.callsRay" $it) $.Values.gcs.kubernetesAuth) }}
      serviceAccountName: {{ $name }}-{{ $service }}
      {{- end }}
      automountServiceAccountToken: {{ $callsKubernetes }}
      {{- include "heliostat.podSettings" $it | nindent 6 }}
      {{- if eq $service "autoscaler" }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "heliostat.selector" $it | nindent 14 }}
      {{- end }}
      containers:
        - name: {{ $service }}
          {{- include "heliostat.containerSettings" $ | nindent 10 }}
          args:
            {{- include (ternary "heliostat.hubArgs" "heliostat.args" $isHub) $it | nindent 12 }}
            {{- range $own.args }}
            - {{ quote . }}
            {{- end }}
          env:
            {{- include (ternary "heliostat.hubEnv" "heliostat.env" $isHub) $it | nindent 12 }}
            {{- range concat $.Values.env ($own.env | default list) }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: grpc, containerPort: {{ $port }}}
            - {name: health, containerPort: {{ $healthPort }}}
            {{- if and (eq $service (include "heliostat.metricsService" $)) $.Values.metrics.enabled }}
            - {name: metrics, containerPort: {{ include "heliostat.metricsPort" $ }}}
            {{- end }}
          # Readiness asks for `liveness` too: `status` is needed most when scaling is unhealthy.
          {{- /* A hub has half an hour, since it may first have to convert a large database. */}}
          {{- $startup := list 2 (ternary 900 60 $isHub) }}
          {{- range $probe, $pace := dict "startup" $startup "readiness" (list 10 3) "liveness" (list 10 6) }}
          {{ $probe }}Probe:
            grpc: {port: {{ $healthPort }}, service: liveness}
            periodSeconds: {{ first $pace }}
            failureThreshold: {{ last $pace }}
            timeoutSeconds: 5
          {{- end }}
          resources: {{- toYaml $own.resources | nindent 12 }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if $own.persistence }}
            - {name: data, mountPath: /var/lib/heliostat}
            {{- end }}
            {{- range $volume, $_ := $files }}
            - {name: {{ $volume }}, mountPath: /etc/heliostat/{{ $volume }}, readOnly: true}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- with $own.persistence }}
        - name: data
          {{- if .enabled }}
          persistentVolumeClaim:
            claimName: {{ .existingClaim | default (printf "%s-%s" $name $service) | quote }}
          {{- else }}
          emptyDir: {}
          {{- end }}
        {{- end }}
        {{- range $volume, $source := $files }}
        - name: {{ $volume }}
          {{- toYaml $source | nindent 10 }}
        {{- end }}
{{- end }}
