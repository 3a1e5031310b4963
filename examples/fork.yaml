# A pod, a snapshot of it, and three forks. Each fork serves the number that the original drew, under
# a host name of its own. The snapshot waits for the pod to run, and the forks for the snapshot.
#
#   kubectl rollout status deployment forks
#   kubectl exec deployment/forks -- sh -c 'hostname; wget -qO- localhost:8080'
apiVersion: v1
kind: Pod
metadata:
  name: original
spec:
  runtimeClassName: vmpool-default
  containers:
    - name: main
      image: registry.test/busybox:1
      command: [sh, -c, 'echo $RANDOM > /tmp/index.html; httpd -p 8080 -h /tmp; trap "exit 0" TERM; sleep inf & wait']
      resources:
        limits: {cpu: 250m, memory: 128Mi}
---
apiVersion: vmpool.io/v1alpha1
kind: VMSnapshot
metadata:
  name: warm
spec:
  podName: original
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: forks
spec:
  replicas: 3
  selector:
    matchLabels: {app: forks}
  template:
    metadata:
      labels: {app: forks}
      annotations: {vmpool.io/restore-from: warm}
    spec:
      runtimeClassName: vmpool-default
      containers:
        - name: main
          image: registry.test/busybox:1
          command: [sh, -c, 'echo $RANDOM > /tmp/index.html; httpd -p 8080 -h /tmp; trap "exit 0" TERM; sleep inf & wait']
          resources:
            limits: {cpu: 250m, memory: 128Mi}
