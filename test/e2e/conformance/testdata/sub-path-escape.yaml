# A subPath that a link leads out of its volume is not mounted.
apiVersion: v1
kind: Pod
metadata:
  name: sub-path-escape
  annotations:
    expect/status: |
      {.status.phase}=Pending
      {.status.containerStatuses[0].state.waiting.reason}=CreateContainerConfigError
spec:
  restartPolicy: Never
  volumes: [{name: work, emptyDir: {}}]
  initContainers:
  - {name: link, image: registry.test/busybox:1, command: [ln, -s, .., /work/out], volumeMounts: [{name: work, mountPath: /work}]}
  containers:
  - {name: main, image: registry.test/busybox:1, command: ["true"], volumeMounts: [{name: work, mountPath: /out, subPath: out}]}
