# A failed startup probe kills within the probe's own grace period, and a probe that overruns its timeout has failed.
apiVersion: v1
kind: Pod
metadata:
  name: probe-failures
  annotations:
    expect/status: |
      {.status.phase}=Running
      {.status.containerStatuses[*].state.terminated.exitCode}=137 137
    expect/events: Unhealthy Killing
spec:
  restartPolicy: Never
  terminationGracePeriodSeconds: 3600
  containers:
  # With no container left to keep, a stock kubelet would stop the whole pod, with the pod's grace period.
  - {name: healthy, image: registry.test/busybox:1, command: [sleep, "600"]}
  - name: slow
    image: registry.test/busybox:1
    command: [sleep, "600"]
    livenessProbe: {exec: {command: [sleep, "60"]}, timeoutSeconds: 1, periodSeconds: 2, failureThreshold: 1, terminationGracePeriodSeconds: 1}
  - name: unstarted
    image: registry.test/busybox:1
    command: [sleep, "600"]
    startupProbe: {tcpSocket: {port: 1}, periodSeconds: 1, failureThreshold: 2, terminationGracePeriodSeconds: 1}
