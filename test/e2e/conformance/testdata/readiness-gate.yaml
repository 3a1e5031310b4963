# A gate holds the pod unready, a condition written by someone else survives, and a new deadline applies.
apiVersion: v1
kind: Pod
metadata:
  name: readiness-gate
  annotations:
    expect/steps: |
      - await: |
          {.status.conditions[?(@.type=="ContainersReady")].status}=True
          {.status.conditions[?(@.type=="Ready")].reason}=ReadinessGatesNotReady
      - kubectl: [patch, pod, readiness-gate, --subresource=status, -p, '{"status":{"conditions":[{"type":"example.com/open","status":"True"}]}}']
      - await: '{.status.conditions[?(@.type=="Ready")].status}=True'
      - kubectl: [patch, pod, readiness-gate, --subresource=status, -p, '{"status":{"conditions":[{"type":"example.com/open","status":"False"}]}}']
      - await: '{.status.conditions[?(@.type=="Ready")].status}=False'
      - kubectl: [patch, pod, readiness-gate, -p, '{"spec":{"activeDeadlineSeconds":1}}']
    expect/status: |
      {.status.phase}=Failed
      {.status.reason}=DeadlineExceeded
      {.status.conditions[?(@.type=="example.com/open")].status}=False
      {.status.containerStatuses[0].state.terminated.exitCode}=137
    expect/events: DeadlineExceeded Killing
spec:
  terminationGracePeriodSeconds: 1
  readinessGates: [{conditionType: example.com/open}]
  containers:
  - {name: main, image: registry.test/busybox:1, command: [sleep, "600"]}
