# The image's stop signal is used, a failed preStop does not hold up the stop,
# and the deletion's grace period replaces the pod's.
apiVersion: v1
kind: Pod
metadata:
  name: grace-period
  finalizers: [conformance.vmpool.io/keep]
  annotations:
    expect/steps: |
      - await: '{.status.conditions[?(@.type=="Ready")].status}=True'
      - {container: polite, exec: test -e /up}
      - kubectl: [delete, pod, grace-period, --wait=false, --grace-period=20]
    expect/status: |
      {.status.phase}=Failed
      {.status.containerStatuses[?(@.name=="main")].state.terminated.exitCode}=137
      {.status.containerStatuses[?(@.name=="polite")].state.terminated.exitCode}=21
    expect/events: Killing FailedPreStopHook
spec:
  terminationGracePeriodSeconds: 3600
  containers:
  - name: main
    image: registry.test/busybox:1
    command: [sleep, "600"]
    lifecycle: {preStop: {exec: {command: ["false"]}}}
  - name: polite
    image: registry.test/conformance/configured:1
    securityContext: {runAsUser: 0}
    command: [sh, -c, "trap 'exit 21' USR1; trap 'exit 22' TERM; touch /up; sleep 600 & wait"]
    lifecycle: {preStop: {sleep: {seconds: 1}}}
