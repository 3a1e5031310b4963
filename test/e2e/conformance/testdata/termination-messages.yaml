# A message comes from another path, or from the end of a failed container's log.
apiVersion: v1
kind: Pod
metadata:
  name: termination-messages
  annotations:
    expect/status: |
      {.status.phase}=Failed
      {.status.containerStatuses[?(@.name=="elsewhere")].state.terminated.message}=moved
      {.status.containerStatuses[?(@.name=="from-log")].state.terminated.message}~^21\n22\n(.*\n)*100\n$
      {.status.containerStatuses[?(@.name=="quiet")].state.terminated.message}=
spec:
  restartPolicy: Never
  securityContext: {runAsUser: 1000}
  containers:
  - {name: elsewhere, image: registry.test/busybox:1, terminationMessagePath: /var/why, command: [sh, -c, printf moved > /var/why]}
  - {name: from-log, image: registry.test/busybox:1, terminationMessagePolicy: FallbackToLogsOnError, command: [sh, -c, seq 100; exit 1]}
  - {name: quiet, image: registry.test/busybox:1, terminationMessagePolicy: FallbackToLogsOnError, command: [echo, all is well]}
