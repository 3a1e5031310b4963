# Only the last 4096 bytes of a message are kept.
apiVersion: v1
kind: Pod
metadata:
  name: long-termination-message
  annotations:
    expect/status: |
      {.status.phase}=Succeeded
      {.status.containerStatuses[0].state.terminated.message}~^\n1182\n(.*\n)*2000\n$
      {.status.qosClass}=Guaranteed
spec:
  restartPolicy: OnFailure
  containers:
  - name: main
    image: registry.test/busybox:1
    command: [sh, -c, seq 2000 > /dev/termination-log]
    resources: {limits: {cpu: 500m, memory: 64Mi}}
