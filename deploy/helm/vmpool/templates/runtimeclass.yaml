apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: {{ include "vmpool.name" . }}
  labels: {{- include "vmpool.labels" (list . "targeting") | nindent 4 }}
handler: vmpool
scheduling:
  nodeSelector:
    vmpool.io/pool: {{ .Values.pool | quote }}
  tolerations:
    - {key: virtual-kubelet.io/provider, operator: Equal, value: vmpool, effect: NoSchedule}
    # The Node goes quiet while the controllers are away, but its VMs run on. These replace the
    # default tolerations, which would evict every pod after five minutes.
    - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute}
    - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute}
