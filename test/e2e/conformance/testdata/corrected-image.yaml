# A pod that waits for an image that does not exist starts once the name is corrected.
apiVersion: v1
kind: Pod
metadata:
  name: corrected-image
  annotations:
    expect/steps: |
      - await: '{.status.containerStatuses[0].state.waiting.reason}=ErrImagePull'
      - kubectl: [set, image, pod/corrected-image, main=registry.test/conformance/version:1]
    expect/status: |
      {.status.phase}=Succeeded
      {.status.containerStatuses[0].restartCount}=0
    expect/log: |
      1
    expect/events: Failed Pulling Pulled
    expect/timing-dependent-events: BackOff
spec:
  restartPolicy: Never
  containers:
  - {name: main, image: registry.test/conformance/version:404, imagePullPolicy: Always, command: [cat, /version]}
