# Under restartPolicy Never a failed init container fails the pod, and nothing after it starts.
apiVersion: v1
kind: Pod
metadata:
  name: init-failure
  annotations:
    expect/status: |
      {.status.phase}=Failed
      {.status.initContainerStatuses[1].state.terminated.exitCode}=5
      {.status.conditions[?(@.type=="Initialized")].reason}=ContainersNotInitialized
      {.status.containerStatuses[0].state.waiting.reason}=PodInitializing
spec:
  restartPolicy: Never
  initContainers:
  - {name: good, image: registry.test/busybox:1, command: ["true"]}
  - {name: bad, image: registry.test/busybox:1, command: [sh, -c, echo giving up; exit 5]}
  - {name: unreached, image: registry.test/busybox:1, command: ["true"]}
  containers:
  - {name: main, image: registry.test/busybox:1, command: ["true"]}
