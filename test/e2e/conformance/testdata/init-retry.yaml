# A failed init container is tried again, and the pod is Pending until it succeeds.
apiVersion: v1
kind: Pod
metadata:
  name: init-retry
  annotations:
    expect/steps: |
      - await: |
          {.status.phase}=Pending
          {.status.initContainerStatuses[1].restartCount}=1
          {.status.initContainerStatuses[1].state.running.startedAt}~.
      - {container: flaky, exec: touch /work/go}
    expect/status: |
      {.status.phase}=Running
      {.status.initContainerStatuses[0].restartCount}=0
      {.status.initContainerStatuses[1].state.terminated.reason}=Completed
      {.status.conditions[?(@.type=="Ready")].status}=True
    expect/log: |
      once
spec:
  volumes: [{name: work, emptyDir: {}}]
  initContainers:
  - name: steady
    image: registry.test/busybox:1
    command: [sh, -c, echo once >> /work/steady]
    volumeMounts: &work [{name: work, mountPath: /work}]
  - name: flaky
    image: registry.test/busybox:1
    command: [sh, -c, "mkdir /work/ran 2>/dev/null && exit 1; until [ -e /work/go ]; do sleep 1; done; sleep 1"]
    volumeMounts: *work
  containers:
  - {name: main, image: registry.test/busybox:1, command: [sh, -c, cat /work/steady; exec sleep 600], volumeMounts: *work}
