{{- if not .Values.controller.settings.guardPriorityClass }}
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: {{ include "vmpool.name" . }}-guard
  labels: {{- include "vmpool.labels" (list . "guard") | nindent 4 }}
description: Keeps the memory of running VMs from being given to other pods.
# The highest that is not the system's.
value: 1000000000
preemptionPolicy: Never
{{- end }}
