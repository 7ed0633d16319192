{{/* It leaves out the cluster's domain, which a pod's search path supplies. */}}
{{- define "heliostat.hubAddress" -}}
{{- include "heliostat.name" . }}-hub.{{ .Release.Namespace }}.svc:{{ (include "heliostat.ports" . | fromYaml).hub -}}
{{- end -}}

{{/* These two take a list: the root context, and the service's name. */}}
{{- define "heliostat.hubArgs" -}}
{{- $root := first . }}{{ $values := $root.Values -}}
- hub
- --listen=0.0.0.0:{{ (include "heliostat.ports" $root | fromYaml).hub }}
- --health-listen=0.0.0.0:{{ include "heliostat.healthPort" $root }}
{{- if $values.metrics.enabled }}
- --metrics-listen=0.0.0.0:{{ include "heliostat.metricsPort" $root }}
{{- end }}
- --logging-level={{ $values.logLevel }}
- --policy=/etc/heliostat/settings/policy.yaml
- --budgets=/etc/heliostat/settings/budgets.yaml
{{- if $values.hub.readers.existingSecret }}
- --readers=/etc/heliostat/readers/readers.yaml
{{- end }}
{{- if not (include "heliostat.tlsSecret" $root) }}
- --plaintext
{{- end }}
{{- end -}}

{{/* Those that begin with HELIOSTAT_HUB are for the commands that `kubectl exec` runs. */}}
{{- define "heliostat.hubEnv" -}}
{{- $root := first . -}}
- {name: HELIOSTAT_STATE_DIR, value: /var/lib/heliostat}
- {name: HELIOSTAT_TOKEN_FILE, value: /etc/heliostat/token/token}
- {name: HELIOSTAT_READ_TOKEN_FILE, value: /etc/heliostat/read-token/token}
- {name: HELIOSTAT_HUB, value: "127.0.0.1:{{ (include "heliostat.ports" $root | fromYaml).hub }}"}
- {name: HELIOSTAT_HUB_TOKEN_FILE, value: /etc/heliostat/token/token}
{{- if include "heliostat.tlsSecret" $root }}
- {name: HELIOSTAT_TLS_CERT, value: /etc/heliostat/tls/tls.crt}
- {name: HELIOSTAT_TLS_KEY, value: /etc/heliostat/tls/tls.key}
- {name: HELIOSTAT_HUB_CA_FILE, value: /etc/heliostat/tls/ca.crt}
{{- else }}
- {name: HELIOSTAT_HUB_PLAINTEXT, value: "true"}
{{- end }}
{{- end -}}

{{/* The pods that report (sidecars, and other releases' telemetry services), and the web page. */}}
{{- define "heliostat.hubCallers" -}}
- namespaceSelector: {}
  podSelector:
    matchLabels: {ray.io/node-type: head}
- namespaceSelector: {}
  podSelector:
    matchLabels: {app.kubernetes.io/name: heliostat, app.kubernetes.io/component: telemetry}
{{- if include "heliostat.hasUi" . }}
- podSelector:
    matchLabels: {{- include "heliostat.selector" (list . "ui") | nindent 6 }}
{{- end }}
{{- end -}}

{{/*
`helm install` and Argo CD list the kinds that the API server has. Plain `helm template` lists no
kind at all, so there the choice goes by `--kube-version`.
*/}}
{{- define "heliostat.admissionApiVersion" -}}
{{- $chosen := .Values.hub.admissionPolicy.apiVersion }}
{{- $served := .Capabilities.APIVersions }}
{{- $knowsKinds := $served.Has "apps/v1/Deployment" }}
{{- $release := .Capabilities.KubeVersion.Version }}
{{- range list (list "v1" ">=1.36.0-0") (list "v1beta1" ">=1.34.0-0") (list "v1alpha1" ">=1.32.0-0") }}
{{- $isServed := $served.Has (printf "admissionregistration.k8s.io/%s/MutatingAdmissionPolicy" (first .)) }}
{{- if or $isServed (and (not $knowsKinds) (semverCompare (last .) $release)) }}
{{- $chosen = $chosen | default (first .) }}
{{- end }}
{{- end }}
{{- if not $chosen }}
{{- fail (cat "this API server," $release | printf "%s, has no MutatingAdmissionPolicy. Kubernetes 1.36 has it by default. On 1.34 and 1.35, start the API server with --feature-gates=MutatingAdmissionPolicy=true and --runtime-config=admissionregistration.k8s.io/v1beta1=true, or v1alpha1 on 1.32 and 1.33. Otherwise set hub.admissionPolicy.enabled=false, and follow examples/kuberay/hub-raycluster.yaml") }}
{{- end -}}
admissionregistration.k8s.io/{{ $chosen }}
{{- end -}}

{{- define "heliostat.hubNotes" -}}
{{- $exec := printf "kubectl exec -n %s deploy/%s-hub -- heliostat" .Release.Namespace (include "heliostat.name" .) -}}
The hub's address is {{ include "heliostat.hubAddress" . }}.
{{ if .Values.hub.admissionPolicy.enabled }}
To give Heliostat to each new autoscaling RayCluster in a namespace, and have it report here:

  kubectl label namespace NAMESPACE heliostat/hub={{ .Release.Name }}

First make sure that head pods there can pull {{ include "heliostat.image" . }}.
{{- with .Values.image.pullSecrets }}
That namespace needs its own copy of each pull Secret: {{ join ", " . }}.
{{- end }}
The label heliostat/adopt=false leaves one RayCluster, RayJob or RayService out.
{{- else }}
To have a RayCluster report here, follow examples/kuberay/hub-raycluster.yaml.
{{- end }}

To see the clusters and their costs, and to make a backup:

  {{ $exec }} status --all-clusters
  {{ $exec }} cost --by team
  {{ $exec }} hub backup - > hub.sqlite.gz
{{- end -}}
