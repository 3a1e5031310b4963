{{- if .Values.userRoles.enabled }}
{{- $name := include "vmpool.name" . }}
{{- range $role := list "viewer" "operator" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-{{ $role }}
  labels: {{- include "vmpool.labels" (list $ "users") | nindent 4 }}
rules:
  - apiGroups: [vmpool.io]
    resources: [vmhosts, vmsnapshots]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [pods, nodes, namespaces, persistentvolumes, events]
    verbs: [get, list, watch]
  # Who leads.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ $name }}]
    verbs: [get]
  # What pods use. The pool's own figures would take nodes/proxy, which also opens exec.
  - apiGroups: [metrics.k8s.io]
    resources: [pods]
    verbs: [get, list]
  {{- if eq $role "operator" }}
  # Cordons, drains, moves and removals. Nothing here writes a pod: that would run code in any namespace.
  - apiGroups: [vmpool.io]
    resources: [vmhosts]
    verbs: [patch, delete]
  # The label vmpool.io/host-of.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [patch]
  # The join command.
  - apiGroups: [""]
    resources: [secrets, services]
    resourceNames: [{{ $name }}-join]
    verbs: [get]
  {{- end }}
{{- end }}
{{- end }}
