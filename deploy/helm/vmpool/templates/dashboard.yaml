{{- if .Values.dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "vmpool.name" . }}-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (include "vmpool.labels" (list . "metrics") | fromYaml) .Values.dashboard.labels | toYaml | nindent 4 }}
  annotations: {{- toYaml .Values.dashboard.annotations | nindent 4 }}
data:
  vmpool.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
