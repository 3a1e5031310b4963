# NAMESPACE stands for the test's own.
apiVersion: v1
kind: ServiceAccount
metadata: {name: metrics-server}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: e2e-metrics-server}
rules:
- {apiGroups: [""], resources: [nodes/metrics], verbs: [get]}
- {apiGroups: [""], resources: [nodes, pods, configmaps], verbs: [get, list, watch]}
- {apiGroups: [authentication.k8s.io, authorization.k8s.io], resources: [tokenreviews, subjectaccessreviews], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: e2e-metrics-server}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: e2e-metrics-server}
subjects: [{kind: ServiceAccount, name: metrics-server, namespace: NAMESPACE}]
---
apiVersion: v1
kind: Service
metadata: {name: metrics-server}
spec:
  selector: {app: metrics-server}
  ports: [{port: 443, targetPort: 10250}]
---
apiVersion: v1
kind: Pod
metadata: {name: metrics-server, labels: {app: metrics-server}}
spec:
  nodeSelector: {kubernetes.io/hostname: node-1}
  serviceAccountName: metrics-server
  containers:
  - name: metrics-server
    image: registry.test/metrics-server:1
    command:
    - /metrics-server
    - --cert-dir=/tmp
    - --secure-port=10250
    - --metric-resolution=10s
    - --kubelet-request-timeout=9s
    - --kubelet-use-node-status-port
    - --kubelet-preferred-address-types=InternalIP
    readinessProbe: {httpGet: {scheme: HTTPS, port: 10250, path: /livez}, periodSeconds: 1, timeoutSeconds: 30}
---
apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata: {name: v1beta1.metrics.k8s.io}
spec:
  group: metrics.k8s.io
  version: v1beta1
  groupPriorityMinimum: 100
  versionPriority: 100
  insecureSkipTLSVerify: true
  service: {name: metrics-server, namespace: NAMESPACE}
