{{- $name := include "vmpool.name" . }}
# The controllers fill in each caBundle.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: {{ $name }}
  labels: {{- include "vmpool.labels" (list . "targeting") | nindent 4 }}
webhooks:
  # Fails closed, so that no pod of a labelled namespace runs without a VM. The controllers' own
  # namespace is exempt, or they could never come back.
  - name: namespace.vmpool.io
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    reinvocationPolicy: IfNeeded
    timeoutSeconds: {{ .Values.webhook.timeoutSeconds }}
    clientConfig:
      service: {name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}, path: /namespace}
    namespaceSelector:
      matchLabels:
        vmpool.io/pool: {{ .Values.pool | quote }}
      matchExpressions:
        - key: kubernetes.io/metadata.name
          operator: NotIn
          values: {{ list .Release.Namespace "kube-system" | uniq | toJson }}
    rules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE]
        resources: [pods]
  # A convenience, so it fails open: it adds the toleration to a pod that selects the pool.
  - name: selector.vmpool.io
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Ignore
    reinvocationPolicy: IfNeeded
    timeoutSeconds: 2
    clientConfig:
      service: {name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}, path: /selector}
    matchConditions:
      - name: selects-the-pool
        expression: >-
          has(object.spec.nodeSelector) && 'vmpool.io/pool' in object.spec.nodeSelector &&
          object.spec.nodeSelector['vmpool.io/pool'] == '{{ .Values.pool }}'
    rules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE]
        resources: [pods]
