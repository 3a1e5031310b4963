apiVersion: v1
kind: ConfigMap
metadata: {name: redis}
data:
  redis.conf: |
    dir /data
    maxmemory 32mb
    include /etc/redis/password.conf
---
apiVersion: v1
kind: Secret
metadata: {name: redis}
stringData: {password: sesame, password.conf: requirepass sesame}
---
apiVersion: v1
kind: Pod
metadata: {name: redis}
spec:
  nodeSelector: {vmpool.io/pool: default}
  tolerations: [{key: virtual-kubelet.io/provider, value: vmpool}]
  securityContext: {runAsUser: 999, runAsGroup: 999, fsGroup: 999, runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
  volumes:
  - {name: data, emptyDir: {}}
  - name: config
    projected:
      defaultMode: 0400
      sources: [{configMap: {name: redis}}, {secret: {name: redis, items: [{key: password.conf, path: password.conf}]}}]
  containers:
  - name: redis
    image: registry.test/debian/redis:1
    command: [redis-server, /etc/redis/redis.conf]
    env: [{name: REDISCLI_AUTH, valueFrom: {secretKeyRef: {name: redis, key: password}}}]
    resources: {limits: {memory: 128Mi}}
    securityContext: {readOnlyRootFilesystem: true, allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
    volumeMounts: [{name: data, mountPath: /data}, {name: config, mountPath: /etc/redis}]
    startupProbe: {tcpSocket: {port: 6379}, periodSeconds: 1, failureThreshold: 200}
    livenessProbe: {exec: {command: &ping [sh, -c, redis-cli ping | grep -q PONG]}, periodSeconds: 3, timeoutSeconds: 60, failureThreshold: 2}
    readinessProbe: {exec: {command: *ping}, periodSeconds: 3, timeoutSeconds: 60}
