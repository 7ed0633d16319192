{{/* Helm allows a release 53 characters, and "-autoscaler" must fit in a Service's 63. */}}
{{- define "heliostat.name" -}}
{{- $name := .Release.Name | replace "." "-" -}}
{{- if not (hasPrefix "heliostat" $name) -}}
{{- $name = printf "heliostat-%s" $name -}}
{{- end -}}
{{- if gt (len $name) 52 -}}
{{- $name = printf "%s-%s" (trunc 43 $name) (sha256sum $name | trunc 8) -}}
{{- end -}}
{{- $name -}}
{{- end -}}

{{/* `helm upgrade --reuse-values` from an earlier chart has neither `hub` nor `reportTo`. */}}
{{- define "heliostat.isHub" -}}
{{- if (.Values.hub).enabled }}true{{ end -}}
{{- end -}}

{{/* The release's services. Each has a Deployment, a Service, a NetworkPolicy and values. */}}
{{- define "heliostat.ports" -}}
{{- if include "heliostat.isHub" . -}}
{hub: 7464}
{{- else -}}
{autoscaler: 7460, state: 7461, instances: 7462, telemetry: 7463}
{{- end -}}
{{- end -}}

{{/* The service that serves the release's metrics, and its port for them. */}}
{{- define "heliostat.metricsService" -}}
{{- if include "heliostat.isHub" . }}hub{{ else }}autoscaler{{ end -}}
{{- end -}}

{{- define "heliostat.metricsPort" -}}
{{- if include "heliostat.isHub" . }}7465{{ else }}{{ .Values.metrics.port }}{{ end -}}
{{- end -}}

{{/* Whether a scrape needs the read-only token. A hub's metrics name every namespace. */}}
{{- define "heliostat.guardsMetrics" -}}
{{- if or (include "heliostat.isHub" .) .Values.gcs.tokenSecret .Values.gcs.kubernetesAuth }}true{{ end -}}
{{- end -}}

{{- define "heliostat.image" -}}
{{- $repository := required "set image.repository to your build of deploy/image" .Values.image.repository -}}
{{- printf "%s:%s" $repository (.Values.image.tag | default .Chart.AppVersion) -}}
{{- end -}}

{{/* Whom each service calls. Both the flags and the NetworkPolicies come from this. */}}
{{- define "heliostat.peers" -}}
{autoscaler: [state, instances, telemetry], instances: [state, telemetry], state: [], telemetry: [state]}
{{- end -}}

{{/* Whether a service needs Ray's token. It takes the root context and the service's name. */}}
{{- define "heliostat.callsRay" -}}
{{- $follows := and (eq (last .) "telemetry") (first .).Values.llm.dashboardAddress -}}
{{- if or (eq (last .) "state") $follows }}true{{ end -}}
{{- end -}}

{{/* Whether a service proves itself to a hub with a service account's token. It takes the same. */}}
{{- define "heliostat.hasHubAccount" -}}
{{- $hub := (first .).Values.reportTo | default dict -}}
{{- if and (eq (last .) "telemetry") $hub.address (not $hub.tokenSecret) }}true{{ end -}}
{{- end -}}

{{- define "heliostat.clusterName" -}}
{{- required "set rayCluster.name to the RayCluster that is to be scaled, or hub.enabled for a hub" .Values.rayCluster.name -}}
{{- end -}}

{{- define "heliostat.clusterNamespace" -}}
{{- .Values.rayCluster.namespace | default .Release.Namespace -}}
{{- end -}}

{{/* It serves only health checks, with no TLS, which a kubelet's gRPC probe cannot speak. */}}
{{- define "heliostat.healthPort" -}}
{{- if eq (int .Values.metrics.port) 7459 }}7458{{ else }}7459{{ end -}}
{{- end -}}

{{/* These three take a list: the root context, and a service or another part's name. */}}
{{- define "heliostat.selector" -}}
app.kubernetes.io/name: heliostat
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{- define "heliostat.labels" -}}
{{ include "heliostat.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end -}}

{{- define "heliostat.metadata" -}}
name: {{ include "heliostat.name" (first .) }}-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels: {{- include "heliostat.labels" . | nindent 2 }}
{{- end -}}
