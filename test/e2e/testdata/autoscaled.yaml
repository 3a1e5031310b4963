apiVersion: apps/v1
kind: Deployment
metadata: {name: busy}
spec:
  selector: {matchLabels: {app: busy}}
  template:
    metadata: {labels: {app: busy}}
    spec:
      nodeSelector: {vmpool.io/pool: default}
      tolerations: [{key: virtual-kubelet.io/provider, value: vmpool}]
      terminationGracePeriodSeconds: 1
      volumes: [{name: memory, emptyDir: {medium: Memory}}]
      containers:
      - name: main
        image: registry.test/busybox:1
        command: [sh, -c, "dd if=/dev/zero of=/memory/held bs=1M count=20; while :; do :; done"]
        resources: {requests: {cpu: 10m}, limits: {cpu: 200m, memory: 64Mi}}
        volumeMounts: [{name: memory, mountPath: /memory}]
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: busy}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: busy}
  maxReplicas: 2
  metrics: [{type: Resource, resource: {name: cpu, target: {type: Utilization, averageUtilization: 100}}}]
