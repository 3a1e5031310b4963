# Passes once a pod in a VM has looked Services up in the cluster's DNS and has reached them.
apiVersion: v1
kind: Pod
metadata:
  name: {{ include "vmpool.name" . }}-test
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "vmpool.labels" (list . "test") | nindent 4 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  runtimeClassName: {{ include "vmpool.name" . }}
  restartPolicy: Never
  automountServiceAccountToken: false
  {{- include "vmpool.pullSecrets" . | nindent 2 }}
  containers:
    - name: connect
      image: {{ include "vmpool.controllerImage" . | quote }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      args:
        - connect
        - kubernetes.default.svc:443
        {{- /* On a node's network the controllers may be on a host, which VMs cannot reach. */}}
        {{- if not .Values.controller.hostNetwork }}
        - {{ include "vmpool.name" . }}.{{ .Release.Namespace }}.svc:7444
        {{- end }}
      securityContext: {{- include "vmpool.restricted" . | nindent 8 }}
