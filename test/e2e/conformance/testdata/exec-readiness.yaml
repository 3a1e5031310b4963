# An exec probe has the container's environment, and readiness follows it both ways without a restart.
apiVersion: v1
kind: Pod
metadata:
  name: exec-readiness
  annotations:
    expect/steps: |
      - await: |
          {.status.containerStatuses[0].started}=true
          {.status.containerStatuses[0].ready}=false
      - exec: touch /tmp/flag
      - await: '{.status.conditions[?(@.type=="Ready")].status}=True'
      - {exec: 'id -u; pwd; echo $FLAG', output: "1000\n/tmp\nflag\n"}
      - {kubectl: [logs, exec-readiness, --tail=2], output: "4\n5\n"}
      - {kubectl: [logs, exec-readiness, --tail=0], output: ""}
      - {kubectl: [logs, exec-readiness, --limit-bytes=3], output: "1\n2"}
      - exec: rm /tmp/flag
    expect/status: |
      {.status.conditions[?(@.type=="Ready")].reason}=ContainersNotReady
      {.status.containerStatuses[0].restartCount}=0
    expect/events: Unhealthy
spec:
  containers:
  - name: main
    image: registry.test/busybox:1
    command: [sh, -c, seq 5; exec sleep 600]
    workingDir: /tmp
    securityContext: {runAsUser: 1000}
    env: [{name: FLAG, value: flag}]
    readinessProbe: {exec: {command: [sh, -c, "test -e $FLAG -a -e $(FLAG)"]}, periodSeconds: 2, timeoutSeconds: 20, failureThreshold: 1}
