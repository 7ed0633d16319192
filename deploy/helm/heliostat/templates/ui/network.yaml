{{- $ingress := (.Values.ui).ingress | default dict }}
{{- if include "heliostat.hasUi" . }}
{{- $it := list . "ui" }}
{{- $port := include "heliostat.uiPort" . }}
apiVersion: v1
kind: Service
metadata: {{- include "heliostat.metadata" $it | nindent 2 }}
spec:
  selector: {{- include "heliostat.selector" $it | nindent 4 }}
  ports:
    - {name: http, port: {{ $port }}, targetPort: http}
{{- if .Values.networkPolicy.enabled }}
{{- if and $ingress.enabled (not .Values.networkPolicy.uiClients) }}
{{- fail "ui.ingress needs your Ingress controller in networkPolicy.uiClients, or no request gets in" }}
{{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "heliostat.metadata" $it | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "heliostat.selector" $it | nindent 6 }}
  policyTypes: [Ingress]
  {{- with .Values.networkPolicy.uiClients }}
  ingress:
    - from: {{- toYaml . | nindent 8 }}
      ports: [{port: {{ $port }}}]
  {{- end }}
{{- end }}
{{- if $ingress.enabled }}
{{- $host := required "ui.ingress needs ui.ingress.host" $ingress.host }}
{{- if and $ingress.tlsSecret (not $ingress.tls) }}
{{- fail "ui.ingress.tlsSecret needs ui.ingress.tls: true" }}
{{- end }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "heliostat.metadata" $it | nindent 2 }}
  {{- with $ingress.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if $ingress.tls }}
  tls:
    - hosts: [{{ quote $host }}]
      {{- with $ingress.tlsSecret }}
      secretName: {{ quote . }}
      {{- end }}
  {{- end }}
  rules:
    - host: {{ quote $host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: {{ include "heliostat.name" . }}-ui, port: {name: http}}
{{- end }}
{{- else if $ingress.enabled }}
{{- fail "ui.ingress needs hub.enabled and ui.enabled: the chart runs the web page only beside a hub" }}
{{- end }}
