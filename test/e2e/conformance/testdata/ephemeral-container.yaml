# kubectl debug adds a container that sees its target's processes, is never restarted, and does not affect readiness.
apiVersion: v1
kind: Pod
metadata:
  name: ephemeral-container
  annotations:
    expect/steps: |
      - await: '{.status.conditions[?(@.type=="Ready")].status}=True'
      - kubectl: [debug, ephemeral-container, --profile=general, --image=registry.test/conformance/version:1, --container=joined, --target=main,
          --, sh, -c, "cat /proc/1/comm /version; ls /proc/1/root/etc/passwd; hostname; exit 9"]
      - await: '{.status.ephemeralContainerStatuses[0].state.terminated.exitCode}=9'
      - kubectl: [debug, ephemeral-container, --profile=general, --image=registry.test/busybox:1, --container=apart, --, sh, -c, "cat /proc/1/comm; sleep 600"]
    expect/status: |
      {.status.conditions[?(@.type=="Ready")].status}=True
      {.status.ephemeralContainerStatuses[?(@.name=="joined")].restartCount}=0
      {.status.ephemeralContainerStatuses[?(@.name=="apart")].state.running.startedAt}~.
    expect/log.joined: |
      sleep
      1
      /proc/1/root/etc/passwd
      ephemeral-container
    expect/log.apart: |
      sh
spec:
  containers:
  - {name: main, image: registry.test/busybox:1, command: [sleep, "600"]}
