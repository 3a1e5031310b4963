{{/* The name of the pool's Node, and the stem of every other name. */}}
{{- define "vmpool.name" -}}
vmpool-{{ .Values.pool }}
{{- end }}

{{/* The labels that select one component's pods. Takes (list $ COMPONENT). */}}
{{- define "vmpool.selector" -}}
{{- $root := index . 0 -}}
app.kubernetes.io/name: vmpool
app.kubernetes.io/instance: {{ $root.Release.Name | quote }}
app.kubernetes.io/component: {{ index . 1 }}
{{- end }}

{{/* The labels of one component's objects. Takes (list $ COMPONENT). */}}
{{- define "vmpool.labels" -}}
{{- $root := index . 0 -}}
{{ include "vmpool.selector" . }}
app.kubernetes.io/version: {{ $root.Chart.AppVersion | replace "+" "_" | quote }}
app.kubernetes.io/managed-by: {{ $root.Release.Service }}
helm.sh/chart: {{ printf "%s-%s" $root.Chart.Name $root.Chart.Version | replace "+" "_" | quote }}
vmpool.io/pool: {{ $root.Values.pool | quote }}
{{- end }}

{{/* An image's reference. Takes (list $ PROGRAM DIGEST). */}}
{{- define "vmpool.image" -}}
{{- $root := index . 0 -}}
{{- $registry := required "image.registry is not set: push the images with `make images REGISTRY=...` and name the same registry here" $root.Values.image.registry -}}
{{ trimSuffix "/" $registry }}/{{ index . 1 }}:{{ $root.Values.image.tag | default ($root.Chart.AppVersion | replace "+" "_") }}{{ with index . 2 }}@{{ . }}{{ end }}
{{- end }}

{{- define "vmpool.controllerImage" -}}
{{ include "vmpool.image" (list . "pool" .Values.image.controllerDigest) }}
{{- end }}

{{- define "vmpool.pullSecrets" -}}
imagePullSecrets:
{{- range .Values.image.pullSecrets }}
  - name: {{ . | quote }}
{{- else }} []
{{- end }}
{{- end }}

{{/* One command-line argument, with "$" kept from the kubelet's expansion. Takes (list FLAG VALUE). */}}
{{- define "vmpool.flag" -}}
- {{ printf "--%s=%s" (index . 0) (index . 1) | replace "$" "$$" | quote }}
{{- end }}

{{/*
A map of settings as command-line arguments: podRange becomes --pod-range. A list or a map gives
one argument an entry, and an empty value gives none. Numbers pass through JSON, since Helm would
print a large one as 1e+06.
*/}}
{{- define "vmpool.flags" -}}
{{- range $key, $value := . }}
{{- $flag := kebabcase $key }}
{{- if kindIs "map" $value }}
{{- range $name, $entry := $value }}
{{ include "vmpool.flag" (list $flag (printf "%s=%s" $name $entry)) }}
{{- end }}
{{- else if kindIs "slice" $value }}
{{- range $value }}
{{ include "vmpool.flag" (list $flag .) }}
{{- end }}
{{- else if kindIs "string" $value }}
{{- if $value }}
{{ include "vmpool.flag" (list $flag $value) }}
{{- end }}
{{- else if not (kindIs "invalid" $value) }}
{{ include "vmpool.flag" (list $flag (toJson $value)) }}
{{- end }}
{{- end }}
{{- end }}

{{/*
The given affinity, narrowed to nodes that are not a pool. Terms are alternatives, so each of them
gets the requirement.
*/}}
{{- define "vmpool.offPools" -}}
{{- $affinity := deepCopy (. | default dict) -}}
{{- $nodes := $affinity.nodeAffinity | default dict -}}
{{- $terms := dig "requiredDuringSchedulingIgnoredDuringExecution" "nodeSelectorTerms" list $nodes | default (list dict) -}}
{{- range $terms -}}
{{- $_ := set . "matchExpressions" (append (.matchExpressions | default list) (dict "key" "vmpool.io/pool" "operator" "DoesNotExist")) -}}
{{- end -}}
{{- $_ := set $nodes "requiredDuringSchedulingIgnoredDuringExecution" (dict "nodeSelectorTerms" $terms) -}}
{{- toYaml (set $affinity "nodeAffinity" $nodes) -}}
{{- end }}

{{/* The security context of every container but hostd's. */}}
{{- define "vmpool.restricted" -}}
runAsNonRoot: true
runAsUser: 65532
runAsGroup: 65532
readOnlyRootFilesystem: true
allowPrivilegeEscalation: false
capabilities:
  drop: [ALL]
seccompProfile:
  type: RuntimeDefault
{{- end }}

{{/* The probes of the controller and of hostd. */}}
{{- define "vmpool.probes" -}}
startupProbe:
  httpGet: {path: /healthz, port: metrics}
  periodSeconds: 1
  timeoutSeconds: 5
  failureThreshold: 300
livenessProbe:
  httpGet: {path: /healthz, port: metrics}
  timeoutSeconds: 5
  failureThreshold: 6
readinessProbe:
  httpGet: {path: /readyz, port: metrics}
  periodSeconds: 2
  timeoutSeconds: 5
{{- end }}
