{{- $name := include "vmpool.name" . }}
{{- $hostd := .Values.hostd }}
{{- $settings := deepCopy $hostd.settings }}
{{- $_ := set $settings "stateDir" ($settings.stateDir | default (printf "/var/lib/vmpool/%s" .Values.pool)) }}
{{- $_ := set $settings "controllers" ($settings.controllers | default (list (printf "%s.%s.svc:7444" $name .Release.Namespace))) }}
{{- if $hostd.enabled }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}-hostd
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "vmpool.labels" (list . "hostd") | nindent 4 }}
spec:
  updateStrategy:
    rollingUpdate:
      maxUnavailable: {{ $hostd.maxUnavailable }}
  selector:
    matchLabels: {{- include "vmpool.selector" (list . "hostd") | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "vmpool.labels" (list . "hostd") | fromYaml) $hostd.podLabels | toYaml | nindent 8 }}
      annotations: {{- merge (dict "checksum/registry-ca" (sha256sum $hostd.registryCA)) $hostd.podAnnotations | toYaml | nindent 8 }}
    spec:
      # The controller copies vmpool.io/host-of to this label, and keeps it until the host is drained.
      nodeSelector:
        vmpool.io/hostd-of: {{ .Values.pool | quote }}
      affinity: {{- include "vmpool.offPools" dict | nindent 8 }}
      tolerations: {{- toYaml $hostd.tolerations | nindent 8 }}
      {{- with $hostd.priorityClassName }}
      priorityClassName: {{ . | quote }}
      {{- end }}
      {{- include "vmpool.pullSecrets" . | nindent 6 }}
      automountServiceAccountToken: false
      # A Service named vmpool-* would otherwise set VMPOOL_* variables, which hostd reads.
      enableServiceLinks: false
      # Taps and routes live in the node's network, and QEMU and the keeper run outside this pod so as to outlive it.
      hostNetwork: true
      hostPID: true
      dnsPolicy: ClusterFirstWithHostNet
      containers:
        - name: hostd
          image: {{ include "vmpool.image" (list . "hostd" .Values.image.hostdDigest) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - --contained
            - --pool={{ .Values.pool }}
            - --name=$(NODE_NAME)
            - --node-name=$(NODE_NAME)
            - --address=$(NODE_IP)
            - --join-token-file=/etc/vmpool/join/token
            - --ca-fingerprint=$(CA_FINGERPRINT)
            - --resolv-conf=/etc/vmpool/resolv.conf
            {{- if $hostd.registryCA }}
            - --registry-ca-file=/etc/vmpool/registry/ca.crt
            {{- end }}
            {{- include "vmpool.flags" $settings | trim | nindent 12 }}
            {{- range $hostd.extraArgs }}
            - {{ . | quote }}
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: NODE_IP
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
            - name: CA_FINGERPRINT
              valueFrom: {secretKeyRef: {name: {{ $name }}-join, key: ca-fingerprint}}
            {{- with $hostd.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: api, containerPort: {{ $settings.apiPort }}}
            - {name: keeper, containerPort: {{ $settings.keeperPort }}}
            - {name: metrics, containerPort: {{ $settings.metricsPort }}}
            - {name: gossip-tcp, containerPort: {{ $settings.gossipPort }}}
            - {name: gossip-udp, containerPort: {{ $settings.gossipPort }}, protocol: UDP}
          {{- include "vmpool.probes" . | nindent 10 }}
          resources: {{- toYaml $hostd.resources | nindent 12 }}
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            # QEMU and log shippers see these from the node, so the paths are the same in here.
            - {name: state, mountPath: {{ $settings.stateDir | quote }}}
            - {name: logs, mountPath: {{ $settings.logDir | quote }}}
            - {name: log-links, mountPath: {{ $settings.logLinkDir | quote }}}
            - {name: join, mountPath: /etc/vmpool/join, readOnly: true}
            - {name: resolv-conf, mountPath: /etc/vmpool/resolv.conf, readOnly: true}
            {{- if $hostd.registryCA }}
            - {name: registry-ca, mountPath: /etc/vmpool/registry, readOnly: true}
            {{- end }}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: state
          hostPath: {path: {{ $settings.stateDir | quote }}, type: DirectoryOrCreate}
        - name: logs
          hostPath: {path: {{ $settings.logDir | quote }}, type: DirectoryOrCreate}
        - name: log-links
          hostPath: {path: {{ $settings.logLinkDir | quote }}, type: DirectoryOrCreate}
        # The controller makes this Secret when it first starts.
        - name: join
          secret:
            secretName: {{ $name }}-join
            defaultMode: 0400
            items: [{key: token, path: token}]
        - name: resolv-conf
          hostPath: {path: {{ $hostd.nodeResolvConf | quote }}, type: File}
        {{- if $hostd.registryCA }}
        - name: registry-ca
          configMap: {name: {{ $name }}-registry-ca}
        {{- end }}
        - name: tmp
          emptyDir: {}
{{- with $hostd.registryCA }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-registry-ca
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "vmpool.labels" (list $ "hostd") | nindent 4 }}
data:
  ca.crt: {{ . | quote }}
{{- end }}
{{- end }}
