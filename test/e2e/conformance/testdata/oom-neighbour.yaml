# A container that runs out of memory is restarted, and its neighbour is not touched.
apiVersion: v1
kind: Pod
metadata:
  name: oom-neighbour
  annotations:
    expect/status: |
      {.status.conditions[?(@.type=="Ready")].status}=True
      {.status.containerStatuses[*].restartCount}=1 0
      {.status.containerStatuses[0].lastState.terminated.reason}=OOMKilled
spec:
  volumes: [{name: work, emptyDir: {}}]
  containers:
  - name: main
    image: registry.test/busybox:1
    command: [sh, -c, "mkdir /work/ran 2>/dev/null || exec sleep 600; sleep 2; exec dd if=/dev/zero of=/dev/null bs=100M count=1"]
    resources: {limits: {memory: 32Mi}}
    volumeMounts: [{name: work, mountPath: /work}]
  - {name: neighbour, image: registry.test/busybox:1, command: [sleep, "600"], resources: {limits: {memory: 32Mi}}}
