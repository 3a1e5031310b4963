{{- $name := include "vmpool.name" . }}
{{- $gateway := .Values.gateway }}
{{- $stateDir := printf "/run/vmpool/%s" .Values.pool }}
{{- if $gateway.enabled }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}-gateway
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "vmpool.labels" (list . "gateway") | nindent 4 }}
spec:
  updateStrategy:
    rollingUpdate:
      # Routes stay in the kernel while a gateway is replaced.
      maxUnavailable: 25%
  selector:
    matchLabels: {{- include "vmpool.selector" (list . "gateway") | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "vmpool.labels" (list . "gateway") | fromYaml) $gateway.podLabels | toYaml | nindent 8 }}
      annotations: {{- toYaml $gateway.podAnnotations | nindent 8 }}
    spec:
      nodeSelector: {{- toYaml $gateway.nodeSelector | nindent 8 }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: vmpool.io/pool, operator: DoesNotExist}
                  # On the pool's own hosts, hostd does this work.
                  - {key: vmpool.io/hostd-of, operator: NotIn, values: [{{ .Values.pool | quote }}]}
      tolerations: {{- toYaml $gateway.tolerations | nindent 8 }}
      {{- with $gateway.priorityClassName }}
      priorityClassName: {{ . | quote }}
      {{- end }}
      {{- include "vmpool.pullSecrets" . | nindent 6 }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      containers:
        - name: gateway
          image: {{ include "vmpool.image" (list . "gateway" .Values.image.gatewayDigest) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - gateway
            - --pool={{ .Values.pool }}
            - --node-name=$(NODE_NAME)
            - --address=$(NODE_IP)
            - --controllers={{ $name }}.{{ .Release.Namespace }}.svc:7445
            - --state-dir={{ $stateDir }}
            {{- with $gateway.metricsPort }}
            - --metrics-port={{ . }}
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: NODE_IP
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
          {{- with $gateway.metricsPort }}
          ports:
            - {name: metrics, containerPort: {{ . }}}
          {{- include "vmpool.probes" $ | nindent 10 }}
          {{- end }}
          resources: {{- toYaml $gateway.resources | nindent 12 }}
          securityContext:
            # NET_ADMIN alone leaves /proc/sys read-only.
            privileged: true
            readOnlyRootFilesystem: true
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: state, mountPath: {{ $stateDir }}}
            - {name: credentials, mountPath: /etc/vmpool/gateway, readOnly: true}
      volumes:
        - name: state
          hostPath: {path: {{ $stateDir }}, type: DirectoryOrCreate}
        # The leader makes and renews this Secret.
        - name: credentials
          secret: {secretName: {{ $name }}-gateway, defaultMode: 0400}
{{- end }}
