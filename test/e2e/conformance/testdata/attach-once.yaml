# With stdinOnce, the end of the first attach is the end of the container's input.
apiVersion: v1
kind: Pod
metadata:
  name: attach-once
  annotations:
    expect/steps: |
      - await: '{.status.containerStatuses[0].ready}=true'
      - kubectl: [attach, --stdin, --quiet, attach-once]
    expect/status: |
      {.status.phase}=Succeeded
    expect/log: |
      input ended
spec:
  restartPolicy: Never
  containers:
  - {name: main, image: registry.test/busybox:1, stdin: true, stdinOnce: true, command: [sh, -c, "cat; echo input ended"]}
