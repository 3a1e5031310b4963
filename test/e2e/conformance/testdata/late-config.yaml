# A container that lacks a key waits, and starts when the key appears.
apiVersion: v1
kind: Secret
metadata: {name: late-config}
---
apiVersion: v1
kind: Pod
metadata:
  name: late-config
  annotations:
    expect/steps: |
      - await: '{.status.containerStatuses[0].state.waiting.reason}=CreateContainerConfigError'
      - kubectl: [patch, secret, late-config, -p, '{"stringData":{"key":"arrived"}}']
    expect/status: |
      {.status.phase}=Succeeded
    expect/log: |
      arrived
    expect/events: Failed
spec:
  restartPolicy: Never
  containers:
  - name: main
    image: registry.test/busybox:1
    command: [sh, -c, echo $VALUE]
    env: [{name: VALUE, valueFrom: {secretKeyRef: {name: late-config, key: key}}}]
