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

{{- define "heliostat.ports" -}}
{autoscaler: 7460, state: 7461, instances: 7462, telemetry: 7463}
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

{{- define "heliostat.clusterName" -}}
{{- required "set rayCluster.name to the RayCluster that is to be scaled" .Values.rayCluster.name -}}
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
