# A new image restarts only its container.
apiVersion: v1
kind: Pod
metadata:
  name: changed-image
  annotations:
    expect/steps: |
      - await: '{.status.conditions[?(@.type=="Ready")].status}=True'
      - kubectl: [set, image, pod/changed-image, main=registry.test/conformance/version:2]
    expect/status: |
      {.status.conditions[?(@.type=="Ready")].status}=True
      {.status.containerStatuses[0].restartCount}=1
      {.status.containerStatuses[0].image}=registry.test/conformance/version:2
      {.status.containerStatuses[1].restartCount}=0
    expect/log: |
      2
    expect/previous-log: |
      1
    expect/events: Killing
spec:
  terminationGracePeriodSeconds: 1
  containers:
  - {name: main, image: registry.test/conformance/version:1, command: [sh, -c, cat /version; exec sleep 600]}
  - {name: other, image: registry.test/busybox:1, command: [sleep, "600"]}
