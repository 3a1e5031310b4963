{{- $settings := .Values.controller.settings }}
{{- if $settings.autoscaleTarget }}
{{- if gt (max 1 $settings.autoscaleMinHosts) (int64 $settings.autoscaleMaxHosts) }}
{{- fail "controller.settings.autoscaleTarget needs controller.settings.autoscaleMaxHosts, of at least 1 and autoscaleMinHosts" }}
{{- end }}
{{- $name := include "vmpool.name" . }}
{{- $labels := include "vmpool.labels" (list . "controller") }}
{{- $target := splitList "/" $settings.autoscaleTarget }}
{{- $resource := splitn "." 2 (first $target) }}
{{- $namespaced := eq (len $target) 3 }}
{{- $kind := ternary "Role" "ClusterRole" $namespaced }}
{{- $write := ternary (list) (list "patch") (eq $settings.observeOnly true) }}
{{- $clusterAPI := has (first $target) (list "machinedeployments.cluster.x-k8s.io" "machinesets.cluster.x-k8s.io") }}
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ $name }}-autoscale
  {{- if $namespaced }}
  namespace: {{ index $target 1 | quote }}
  {{- end }}
  labels: {{- $labels | nindent 4 }}
rules:
  # The one object that makes the pool's machines. Only its replicas can be changed.
  - apiGroups: [{{ $resource._1 | quote }}]
    resources: [{{ $resource._0 | quote }}]
    resourceNames: [{{ last $target | quote }}]
    verbs: [get]
  - apiGroups: [{{ $resource._1 | quote }}]
    resources: [{{ printf "%s/scale" $resource._0 | quote }}]
    resourceNames: [{{ last $target | quote }}]
    verbs: {{ prepend $write "get" | toJson }}
  {{- if or (eq $settings.autoscaleRemoval "machine") (and $clusterAPI (eq $settings.autoscaleRemoval "auto")) }}
  # To find each host's Machine, and to set the delete-machine annotation.
  - apiGroups: [cluster.x-k8s.io]
    resources: [machines]
    verbs: {{ prepend $write "list" | toJson }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ $name }}-autoscale
  {{- if $namespaced }}
  namespace: {{ index $target 1 | quote }}
  {{- end }}
  labels: {{- $labels | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name }}-autoscale}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
