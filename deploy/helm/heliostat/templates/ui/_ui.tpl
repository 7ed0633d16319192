{{/* The web page runs only beside a hub. */}}
{{- define "heliostat.hasUi" -}}
{{- if and (include "heliostat.isHub" .) (.Values.ui).enabled }}true{{ end -}}
{{- end -}}

{{- define "heliostat.uiPort" }}7470{{ end -}}

{{/* Each flag that names a file, with the Secret and the key that the file comes from. */}}
{{- define "heliostat.uiFiles" -}}
{{- $ui := .Values.ui -}}
cookie-key-file:
  secret: {{ $ui.cookieKey.existingSecret | default (printf "%s-cookie-key" (include "heliostat.name" .)) | quote }}
  key: {{ quote $ui.cookieKey.key }}
{{- with include "heliostat.tlsSecret" . }}
hub-ca: {secret: {{ quote . }}, key: ca.crt}
{{- end }}
{{- /* Without a proxy each reader brings a token, and the pod has none. */}}
{{- if $ui.proxy.secret.existingSecret }}
proxy-secret-file: {secret: {{ quote $ui.proxy.secret.existingSecret }}, key: {{ quote $ui.proxy.secret.key }}}
hub-token-file:
  {{- if $ui.proxy.token.existingSecret }}
  secret: {{ quote $ui.proxy.token.existingSecret }}
  key: {{ quote $ui.proxy.token.key }}
  {{- else }}
  secret: {{ include "heliostat.readTokenSecret" . | quote }}
  key: {{ include "heliostat.readTokenKey" . | quote }}
  {{- end }}
{{- else if $ui.proxy.token.existingSecret }}
{{- fail "ui.proxy.token is used only behind a proxy, so it needs ui.proxy.secret.existingSecret" }}
{{- end }}
{{- end -}}

{{- define "heliostat.uiNotes" -}}
{{- $ui := .Values.ui }}{{ $port := include "heliostat.uiPort" . -}}
{{- if $ui.ingress.enabled -}}
The web page is at {{ ternary "https" "http" $ui.ingress.tls }}://{{ $ui.ingress.host }}/. To reach it without the Ingress,
{{- else -}}
To see the web page,
{{- end }} run this and open http://127.0.0.1:{{ $port }}/:

  kubectl port-forward -n {{ .Release.Namespace }} service/{{ include "heliostat.name" . }}-ui {{ $port }}

Sign in with the read-only token:

  kubectl get secret -n {{ .Release.Namespace }} {{ include "heliostat.readTokenSecret" . }} -o go-template='{{ printf "{{index .data %q | base64decode}}" (include "heliostat.readTokenKey" .) }}'
{{- with $ui.proxy.secret.existingSecret }}

Readers behind your proxy need no token. The proxy must send the key `{{ $ui.proxy.secret.key }}` of the Secret
{{ . }}, in the header X-Heliostat-Proxy-Secret or as the basic-auth password.
{{- end }}
{{- end -}}
