{{- if .Values.prometheusRule.enabled }}
{{- $settings := .Values.prometheusRule }}
{{- $group := first (.Files.Get "files/alerts.yaml" | replace "POOL" .Values.pool | fromYaml).groups }}
{{- $names := list }}
{{- $rules := list }}
{{- range $group.rules }}
{{- $names = append $names .alert }}
{{- if not (has .alert $settings.disabled) }}
{{- $rules = append $rules (set . "labels" (merge (dict "pool" $.Values.pool) $settings.alertLabels .labels)) }}
{{- end }}
{{- end }}
{{- range $settings.disabled }}
{{- if not (has . $names) }}
{{- fail (printf "prometheusRule.disabled has %q, but the alerts are %s" . (join ", " $names)) }}
{{- end }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "vmpool.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (include "vmpool.labels" (list . "metrics") | fromYaml) $settings.labels | toYaml | nindent 4 }}
spec:
  groups: {{- list (set $group "rules" $rules) | toYaml | nindent 4 }}
{{- end }}
