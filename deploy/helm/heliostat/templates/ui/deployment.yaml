{{- if include "heliostat.hasUi" . }}
{{- $it := list . "ui" }}
{{- $ui := .Values.ui }}
{{- $port := include "heliostat.uiPort" . }}
{{- $files := include "heliostat.uiFiles" . | fromYaml }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "heliostat.metadata" $it | nindent 2 }}
spec:
  replicas: {{ $ui.replicas }}
  selector:
    matchLabels: {{- include "heliostat.selector" $it | nindent 6 }}
  template:
    metadata: {{- include "heliostat.podMetadata" $it | nindent 6 }}
    spec:
      automountServiceAccountToken: false
      {{- include "heliostat.podSettings" $it | nindent 6 }}
      containers:
        - name: ui
          {{- include "heliostat.containerSettings" . | nindent 10 }}
          args:
            - ui
            - --listen=0.0.0.0:{{ $port }}
            - --plaintext
            - --hub={{ include "heliostat.hubAddress" . }}
            {{- if not (include "heliostat.tlsSecret" .) }}
            - --hub-plaintext
            {{- end }}
            {{- range $flag, $_ := $files }}
            - --{{ $flag }}=/etc/heliostat/{{ $flag }}/value
            {{- end }}
            {{- $namespace := .Release.Namespace }}
            {{- range list "" (printf ".%s" $namespace) (printf ".%s.svc" $namespace) (printf ".%s.svc.cluster.local" $namespace) }}
            - --allow-host={{ include "heliostat.name" $ }}-ui{{ . }}
            {{- end }}
            {{- range append ($ui.extraHosts | default list) $ui.ingress.host | compact }}
            - {{ printf "--allow-host=%s" . | quote }}
            {{- end }}
            {{- range $ui.args }}
            - {{ quote . }}
            {{- end }}
          {{- with $ui.env }}
          env: {{- toYaml . | nindent 12 }}
          {{- end }}
          ports:
            - {name: http, containerPort: {{ $port }}}
          # It stays ready while the hub is down, to tell readers so.
          {{- range $probe, $pace := dict "startup" (list 2 60) "readiness" (list 10 3) "liveness" (list 10 6) }}
          {{ $probe }}Probe:
            httpGet: {port: {{ $port }}, path: /healthz}
            periodSeconds: {{ first $pace }}
            failureThreshold: {{ last $pace }}
            timeoutSeconds: 5
          {{- end }}
          resources: {{- toYaml $ui.resources | nindent 12 }}
          volumeMounts:
            {{- range $flag, $_ := $files }}
            - {name: {{ $flag }}, mountPath: /etc/heliostat/{{ $flag }}, readOnly: true}
            {{- end }}
      volumes:
        {{- range $flag, $source := $files }}
        - name: {{ $flag }}
          secret:
            secretName: {{ quote $source.secret }}
            items: [{key: {{ quote $source.key }}, path: value}]
        {{- end }}
{{- end }}
