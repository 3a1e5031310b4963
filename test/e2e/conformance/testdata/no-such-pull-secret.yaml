# A missing pull secret is reported, and the pull goes on without it.
apiVersion: v1
kind: Pod
metadata:
  name: no-such-pull-secret
  annotations:
    expect/status: |
      {.status.phase}=Succeeded
    expect/log: |
      pulled
    expect/events: FailedToRetrieveImagePullSecret
spec:
  restartPolicy: Never
  imagePullSecrets: [{name: absent}]
  containers:
  - {name: main, image: registry.test/busybox:1, imagePullPolicy: Always, command: [echo, pulled]}
