{{- if .Values.serviceMonitor.enabled }}
{{- $name := include "vmpool.name" . }}
{{- $ports := dict "controller" .Values.controller.settings.metricsPort }}
{{- if .Values.hostd.enabled }}
{{- $_ := set $ports "hostd" .Values.hostd.settings.metricsPort }}
{{- end }}
{{- if and .Values.gateway.enabled .Values.gateway.metricsPort }}
{{- $_ := set $ports "gateway" .Values.gateway.metricsPort }}
{{- end }}
{{- range $component, $port := $ports }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-{{ $component }}-stats
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "vmpool.labels" (list $ "metrics") | nindent 4 }}
spec:
  clusterIP: None
  # A pod that is not ready is the one whose metrics are wanted most.
  publishNotReadyAddresses: true
  selector: {{- include "vmpool.selector" (list $ $component) | nindent 4 }}
  ports:
    - {name: metrics, port: {{ $port }}, targetPort: metrics}
---
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (include "vmpool.labels" (list . "metrics") | fromYaml) .Values.serviceMonitor.labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "vmpool.selector" (list . "metrics") | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ .Values.serviceMonitor.interval }}
      # hostd's series name the pod in the VM, which must not be replaced by hostd's own.
      honorLabels: true
      # The dashboard and the alerts go by these two.
      relabelings:
        - {action: replace, targetLabel: pool, replacement: {{ .Values.pool | quote }}}
        - {action: replace, targetLabel: host, sourceLabels: [__meta_kubernetes_pod_node_name]}
{{- end }}
