# A sidecar is restarted even under restartPolicy Never, and its readiness counts for the pod.
apiVersion: v1
kind: Pod
metadata:
  name: sidecar-restart
  annotations:
    expect/steps: |
      - await: |
          {.status.containerStatuses[0].ready}=true
          {.status.initContainerStatuses[0].ready}=false
          {.status.conditions[?(@.type=="Ready")].status}=False
      - {exec: touch /work/quit}
    expect/status: |
      {.status.initContainerStatuses[0].restartCount}=1
      {.status.initContainerStatuses[0].lastState.terminated.reason}=Completed
      {.status.conditions[?(@.type=="Ready")].status}=True
    expect/timing-dependent-events: Unhealthy BackOff
spec:
  restartPolicy: Never
  volumes: [{name: work, emptyDir: {}}]
  initContainers:
  - name: side
    image: registry.test/busybox:1
    restartPolicy: Always
    command: [sh, -c, "[ -e /work/quit ] && touch /ready && exec sleep 600; until [ -e /work/quit ]; do sleep 1; done"]
    readinessProbe: {exec: {command: [test, -e, /ready]}, periodSeconds: 2, timeoutSeconds: 20}
    volumeMounts: &work [{name: work, mountPath: /work}]
  containers:
  - {name: main, image: registry.test/busybox:1, command: [sleep, "600"], volumeMounts: *work}
