{{- $pool := include "vmpool.name" . }}
{{- $name := printf "%s-uninstall" $pool }}
{{- $controller := .Values.controller }}
{{- /* These rights exist only while the hook runs. */}}
{{- define "vmpool.hookMetadata" -}}
{{- $root := index . 0 -}}
name: {{ include "vmpool.name" $root }}-uninstall
labels: {{- include "vmpool.labels" (list $root "uninstall") | nindent 2 }}
annotations:
  helm.sh/hook: pre-delete
  helm.sh/hook-weight: {{ index . 1 | quote }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "vmpool.hookMetadata" (list . 0) | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "vmpool.hookMetadata" (list . 0) | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, patch]
  - apiGroups: [""]
    resources: [nodes]
    resourceNames: [{{ $pool }}]
    verbs: [delete]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ $pool }}]
    verbs: [delete]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, patch, delete]
  # Only to take the pool's finalizer off.
  - apiGroups: [vmpool.io]
    resources: [vmsnapshots]
    verbs: [get, list, update]
  - apiGroups: [vmpool.io]
    resources: [vmhosts]
    verbs: [get, list, update, delete]
  - apiGroups: [vmpool.io]
    resources: [vmhosts/status]
    verbs: [update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "vmpool.hookMetadata" (list . 0) | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
rules:
  - apiGroups: [apps]
    resources: [deployments/scale]
    resourceNames: [{{ $pool }}]
    verbs: [patch]
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [{{ $pool }}-hostd, {{ $pool }}-gateway]
    verbs: [get, delete]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [{{ $pool }}-keys]
    verbs: [get]
  - apiGroups: [""]
    resources: [pods, events]
    verbs: [create]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [list, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "vmpool.hookMetadata" (list . 1) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "vmpool.hookMetadata" (list . 1) | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
---
# Succeeds whatever it finds, since a failed hook would wedge the release. It requests no
# resources, so that a full cluster cannot hold it up.
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "vmpool.hookMetadata" (list . 2) | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
spec:
  template:
    metadata:
      labels: {{- include "vmpool.labels" (list . "uninstall") | nindent 8 }}
    spec:
      serviceAccountName: {{ $name }}
      restartPolicy: Never
      {{- include "vmpool.pullSecrets" . | nindent 6 }}
      enableServiceLinks: false
      # It calls the hosts, so it runs where a controller would.
      hostNetwork: {{ $controller.hostNetwork }}
      nodeSelector: {{- toYaml $controller.nodeSelector | nindent 8 }}
      tolerations: {{- toYaml $controller.tolerations | nindent 8 }}
      affinity: {{- include "vmpool.offPools" (pick $controller.affinity "nodeAffinity") | nindent 8 }}
      containers:
        - name: uninstall
          image: {{ include "vmpool.controllerImage" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - uninstall
            - --pool={{ .Values.pool }}
            - --namespace={{ .Release.Namespace }}
            - --pod-grace={{ .Values.uninstall.podGrace }}
          securityContext: {{- include "vmpool.restricted" . | nindent 12 }}
