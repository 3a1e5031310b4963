{{- $name := include "vmpool.name" . }}
# Every replica answers here, leader or not.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "vmpool.labels" (list . "controller") | nindent 4 }}
spec:
  selector: {{- include "vmpool.selector" (list . "controller") | nindent 4 }}
  ports:
    - {name: webhook, port: 443, targetPort: webhook}
    - {name: enrolment, port: 7444, targetPort: enrolment}
    - {name: gateway, port: 7445, targetPort: gateway}
{{- with .Values.joinService }}
{{- if .type }}
---
# For hosts outside the cluster. It exposes enrolment and nothing else.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-join
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "vmpool.labels" (list $ "join") | nindent 4 }}
  annotations: {{- toYaml .annotations | nindent 4 }}
spec:
  type: {{ .type }}
  {{- with .loadBalancerSourceRanges }}
  loadBalancerSourceRanges: {{- toYaml . | nindent 4 }}
  {{- end }}
  selector: {{- include "vmpool.selector" (list $ "controller") | nindent 4 }}
  ports:
    - name: enrolment
      port: {{ .port }}
      targetPort: enrolment
      {{- with .nodePort }}
      nodePort: {{ . }}
      {{- end }}
{{- end }}
{{- end }}
