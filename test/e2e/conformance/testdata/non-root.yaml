# runAsNonRoot refuses root, and a user that is known only by name.
apiVersion: v1
kind: Pod
metadata:
  name: non-root
  annotations:
    expect/status: |
      {.status.phase}=Pending
      {.status.containerStatuses[*].state.waiting.reason}=CreateContainerConfigError CreateContainerConfigError CreateContainerConfigError
spec:
  securityContext: {runAsNonRoot: true}
  containers:
  - {name: asks-for-root, image: registry.test/busybox:1, securityContext: {runAsUser: 0}}
  - {name: image-is-root, image: registry.test/busybox:1}
  - {name: named-user, image: registry.test/conformance/configured:1}
