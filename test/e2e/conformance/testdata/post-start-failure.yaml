# A failed postStart hook kills its container.
apiVersion: v1
kind: Pod
metadata:
  name: post-start-failure
  annotations:
    expect/status: |
      {.status.phase}=Failed
      {.status.containerStatuses[0].state.terminated.exitCode}=137
    expect/events: FailedPostStartHook Killing
spec:
  restartPolicy: Never
  terminationGracePeriodSeconds: 1
  containers:
  - name: main
    image: registry.test/busybox:1
    command: [sleep, "600"]
    lifecycle: {postStart: {exec: {command: [sh, -c, exit 4]}}}
