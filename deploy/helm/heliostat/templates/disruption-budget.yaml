{{- if and (not (include "heliostat.isHub" .)) (gt (int .Values.autoscaler.replicas) 1) }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "heliostat.metadata" (list . "autoscaler") | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "heliostat.selector" (list . "autoscaler") | nindent 6 }}
{{- end }}
