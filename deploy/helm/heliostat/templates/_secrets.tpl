{{/*
`helm upgrade --reuse-values` leaves out the defaults that an earlier chart lacked, so the
templates read `tls` and `readToken` only through these.
*/}}
{{- define "heliostat.tlsSecret" -}}
{{- $tls := .Values.tls | default dict }}
{{- if dig "enabled" true $tls }}
{{- $tls.existingSecret | default (printf "%s-tls" (include "heliostat.name" .)) }}
{{- else if $tls.existingSecret }}
{{- fail "tls.existingSecret needs tls.enabled: true" }}
{{- end }}
{{- end -}}

{{- define "heliostat.readTokenSecret" -}}
{{- (.Values.readToken).existingSecret | default (printf "%s-read-token" (include "heliostat.name" .)) -}}
{{- end -}}

{{- define "heliostat.readTokenKey" -}}
{{- (.Values.readToken).key | default "token" -}}
{{- end -}}

{{- define "heliostat.tokenSecret" -}}
{{- .Values.token.existingSecret | default (printf "%s-token" (include "heliostat.name" .)) -}}
{{- end -}}

{{/* The Secrets that the chart makes, by the ends of their names. */}}
{{- define "heliostat.ownSecrets" -}}
{{- $parts := list }}
{{- if not .Values.token.existingSecret }}{{ $parts = append $parts "token" }}{{ end }}
{{- if not (.Values.readToken).existingSecret }}{{ $parts = append $parts "read-token" }}{{ end }}
{{- if include "heliostat.hasUi" . }}
{{- if not .Values.ui.cookieKey.existingSecret }}{{ $parts = append $parts "cookie-key" }}{{ end }}
{{- end }}
{{- if and (include "heliostat.tlsSecret" .) (not (.Values.tls).existingSecret) }}
{{- $parts = concat $parts (list "ca" "tls") }}
{{- /* A hub asks for no client certificate. */}}
{{- if not (include "heliostat.isHub" .) }}{{ $parts = append $parts "client-tls" }}{{ end }}
{{- end }}
{{- toJson $parts }}
{{- end -}}

{{/* A CronJob's name may have 52 characters. */}}
{{- define "heliostat.cronJob" -}}
{{- $name := include "heliostat.name" . }}
{{- if gt (len $name) 44 }}{{ $name = printf "%s-%s" (trunc 35 $name) (sha256sum $name | trunc 8) }}{{ end }}
{{- $name }}-secrets
{{- end -}}

{{- define "heliostat.secretsJob" -}}
{{- $name := include "heliostat.name" . }}
{{- $it := list . "secrets" }}
{{- $parts := include "heliostat.ownSecrets" . | fromYamlArray -}}
# The services cannot start until it has succeeded.
backoffLimit: 100
template:
  metadata: {{- include "heliostat.podMetadata" $it | nindent 4 }}
  spec:
    restartPolicy: OnFailure
    serviceAccountName: {{ $name }}-secrets
    automountServiceAccountToken: true
    {{- include "heliostat.podSettings" $it | nindent 4 }}
    containers:
      - name: fill-secrets
        {{- include "heliostat.containerSettings" . | nindent 8 }}
        args:
          - fill-secrets
          - --namespace={{ .Release.Namespace }}
          {{- if has "token" $parts }}
          - {{ printf "--token=%s-token/%s" $name .Values.token.key | quote }}
          {{- end }}
          {{- if has "read-token" $parts }}
          - {{ printf "--token=%s-read-token/%s" $name (include "heliostat.readTokenKey" .) | quote }}
          {{- end }}
          {{- if has "cookie-key" $parts }}
          - {{ printf "--token=%s-cookie-key/%s" $name .Values.ui.cookieKey.key | quote }}
          {{- end }}
          {{- if has "ca" $parts }}
          - --ca={{ $name }}-ca
          - --tls={{ $name }}-tls
          {{- if has "client-tls" $parts }}
          - --client-tls={{ $name }}-client-tls
          {{- end }}
          {{- /* The first two are for `kubectl exec` and `kubectl port-forward`. */}}
          - --host=127.0.0.1
          - --host=localhost
          {{- $namespace := .Release.Namespace }}
          {{- range $service, $_ := include "heliostat.ports" . | fromYaml }}
          {{- range list "" (printf ".%s" $namespace) (printf ".%s.svc" $namespace) (printf ".%s.svc.cluster.local" $namespace) }}
          - --host={{ $name }}-{{ $service }}{{ . }}
          {{- end }}
          {{- end }}
          {{- if include "heliostat.isHub" . }}
          {{- range .Values.hub.extraHosts }}
          - {{ printf "--host=%s" . | quote }}
          {{- end }}
          {{- end }}
          {{- end }}
        resources:
          requests: {cpu: 50m, memory: 96Mi}
          limits: {cpu: 500m, memory: 256Mi}
        volumeMounts: [{name: tmp, mountPath: /tmp}]
    volumes: [{name: tmp, emptyDir: {}}]
{{- end -}}
