{{- $name := include "vmpool.name" . }}
{{- $controller := .Values.controller }}
{{- $settings := $controller.settings }}
{{- if and $settings.approveServingCsr (not $settings.servingCsr) }}
{{- fail "controller.settings.approveServingCsr needs controller.settings.servingCsr" }}
{{- end }}
{{- if and $settings.servingCsr $controller.servingCertificateSecret }}
{{- fail "set controller.settings.servingCsr or controller.servingCertificateSecret, not both" }}
{{- end }}
{{- if and (not $settings.snapshotRegistry) (or $settings.snapshotRegistrySecret $settings.snapshotRegistryPlainHttp $controller.snapshotRegistryCA) }}
{{- fail "the snapshot registry has settings, but controller.settings.snapshotRegistry is empty" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "vmpool.labels" (list . "controller") | nindent 4 }}
spec:
  replicas: {{ $controller.replicas }}
  strategy:
    rollingUpdate:
      # On the host's network an extra replica may find no node with free ports.
      maxSurge: {{ ternary 0 1 $controller.hostNetwork }}
      maxUnavailable: {{ ternary 1 0 $controller.hostNetwork }}
  selector:
    matchLabels: {{- include "vmpool.selector" (list . "controller") | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "vmpool.labels" (list . "controller") | fromYaml) $controller.podLabels | toYaml | nindent 8 }}
      annotations: {{- toYaml $controller.podAnnotations | nindent 8 }}
    spec:
      serviceAccountName: {{ $name }}
      {{- include "vmpool.pullSecrets" . | nindent 6 }}
      enableServiceLinks: false
      hostNetwork: {{ $controller.hostNetwork }}
      {{- with $controller.priorityClassName }}
      priorityClassName: {{ . | quote }}
      {{- end }}
      nodeSelector: {{- toYaml $controller.nodeSelector | nindent 8 }}
      tolerations: {{- toYaml $controller.tolerations | nindent 8 }}
      affinity: {{- include "vmpool.offPools" $controller.affinity | nindent 8 }}
      topologySpreadConstraints:
        {{- with $controller.topologySpreadConstraints }}
        {{- toYaml . | nindent 8 }}
        {{- else }}
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels: {{- include "vmpool.selector" (list . "controller") | nindent 14 }}
        {{- end }}
      containers:
        - name: pool
          image: {{ include "vmpool.controllerImage" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - --pool={{ .Values.pool }}
            - --namespace={{ .Release.Namespace }}
            - --address=$(POD_IP)
            - --webhook-service={{ $name }}
            - --gateways={{ .Values.gateway.enabled }}
            - --guard-image={{ include "vmpool.controllerImage" . }}
            {{- if not $settings.guardPriorityClass }}
            - --guard-priority-class={{ $name }}-guard
            {{- end }}
            {{- range .Values.image.pullSecrets }}
            - --guard-image-pull-secrets={{ . }}
            {{- end }}
            {{- if $controller.servingCertificateSecret }}
            - --tls-cert-file=/etc/vmpool/serving/tls.crt
            - --tls-private-key-file=/etc/vmpool/serving/tls.key
            {{- end }}
            {{- if $controller.clientCA }}
            - --client-ca-file=/etc/vmpool/client-ca/ca.crt
            {{- end }}
            {{- if $controller.snapshotRegistryCA }}
            - --snapshot-registry-ca-file=/etc/vmpool/snapshot-registry/ca.crt
            {{- end }}
            {{- include "vmpool.flags" $settings | trim | nindent 12 }}
            {{- range $controller.extraArgs }}
            - {{ . | quote }}
            {{- end }}
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            {{- with $controller.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: kubelet, containerPort: {{ $settings.kubeletPort }}}
            - {name: enrolment, containerPort: {{ $settings.enrolmentPort }}}
            - {name: gateway, containerPort: {{ $settings.gatewayPort }}}
            - {name: webhook, containerPort: {{ $settings.webhookPort }}}
            - {name: metrics, containerPort: {{ $settings.metricsPort }}}
            - {name: gossip-tcp, containerPort: {{ $settings.gossipPort }}}
            - {name: gossip-udp, containerPort: {{ $settings.gossipPort }}, protocol: UDP}
          {{- include "vmpool.probes" . | nindent 10 }}
          resources: {{- toYaml $controller.resources | nindent 12 }}
          securityContext: {{- include "vmpool.restricted" . | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            {{- if $controller.servingCertificateSecret }}
            - {name: serving, mountPath: /etc/vmpool/serving, readOnly: true}
            {{- end }}
            {{- if $controller.clientCA }}
            - {name: client-ca, mountPath: /etc/vmpool/client-ca, readOnly: true}
            {{- end }}
            {{- if $controller.snapshotRegistryCA }}
            - {name: snapshot-registry-ca, mountPath: /etc/vmpool/snapshot-registry, readOnly: true}
            {{- end }}
      volumes:
        {{- if $controller.snapshotRegistryCA }}
        - name: snapshot-registry-ca
          configMap: {name: {{ $name }}-snapshot-registry-ca}
        {{- end }}
        {{- with $controller.servingCertificateSecret }}
        - name: serving
          secret: {secretName: {{ . | quote }}}
        {{- end }}
        {{- if $controller.clientCA }}
        - name: client-ca
          configMap: {name: {{ $name }}-client-ca}
        {{- end }}
{{- with $controller.clientCA }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-client-ca
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "vmpool.labels" (list $ "controller") | nindent 4 }}
data:
  ca.crt: {{ . | quote }}
{{- end }}
{{- with $controller.snapshotRegistryCA }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-snapshot-registry-ca
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "vmpool.labels" (list $ "controller") | nindent 4 }}
data:
  ca.crt: {{ . | quote }}
{{- end }}
{{- if $controller.disruptionBudget }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "vmpool.labels" (list . "controller") | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "vmpool.selector" (list . "controller") | nindent 6 }}
{{- end }}
