# Each container says why it can't start, and none holds up the others.
apiVersion: v1
kind: Pod
metadata:
  name: unusable-images
  annotations:
    expect/status: |
      {.status.phase}=Pending
      {.status.containerStatuses[?(@.name=="invalid")].state.waiting.reason}=InvalidImageName
      {.status.containerStatuses[?(@.name=="never")].state.waiting.reason}=ErrImageNeverPull
      {.status.containerStatuses[?(@.name=="main")].ready}=true
    expect/events: InspectFailed ErrImageNeverPull
spec:
  containers:
  - {name: invalid, image: registry.test/UPPER:1}
  - {name: never, image: registry.test/conformance/unpulled:1, imagePullPolicy: Never}
  - {name: main, image: registry.test/busybox:1, command: [sleep, "600"]}
