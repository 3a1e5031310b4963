{{- if .Values.storageClass.create }}
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: {{ include "vmpool.name" . }}
  labels: {{- include "vmpool.labels" (list . "storage") | nindent 4 }}
  annotations:
    storageclass.kubernetes.io/is-default-class: {{ .Values.storageClass.isDefault | quote }}
provisioner: {{ printf "vmpool.io/%s" (toString .Values.pool) | quote }}
reclaimPolicy: {{ .Values.storageClass.reclaimPolicy }}
volumeBindingMode: WaitForFirstConsumer
allowedTopologies:
  - matchLabelExpressions:
      - {key: vmpool.io/pool, values: [{{ .Values.pool | quote }}]}
{{- end }}
