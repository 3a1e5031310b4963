# Deletion runs preStop, then signals the main container, then the sidecars in reverse order.
apiVersion: v1
kind: Pod
metadata:
  name: stop-order
  finalizers: [conformance.vmpool.io/keep]
  annotations:
    expect/steps: |
      - await: '{.status.conditions[?(@.type=="Ready")].status}=True'
      - {exec: "cat /work/order", output: "first second main "}
      - kubectl: [delete, pod, stop-order, --wait=false]
    expect/status: |
      {.status.phase}=Succeeded
      {.status.initContainerStatuses[0].state.terminated.message}=first second main hook -main -second -first
    expect/events: Killing
    expect/timing-dependent-events: Unhealthy
spec:
  terminationGracePeriodSeconds: 120
  volumes: [{name: work, emptyDir: {}}]
  initContainers:
  - name: first
    image: registry.test/busybox:1
    restartPolicy: Always
    command: &report
    - sh
    - -c
    - |
      trap 'sleep 1; printf -- "-$NAME " >> /work/order; printf %s "$(xargs < /work/order)" > /dev/termination-log; exit 0' TERM
      printf "$NAME " >> /work/order; touch /up
      sleep 600 & wait
    env: [{name: NAME, value: first}]
    startupProbe: &up {exec: {command: [test, -e, /up]}, periodSeconds: 1, timeoutSeconds: 20, failureThreshold: 100}
    volumeMounts: &work [{name: work, mountPath: /work}]
  - {name: second, image: registry.test/busybox:1, restartPolicy: Always, command: *report, env: [{name: NAME, value: second}], startupProbe: *up, volumeMounts: *work}
  containers:
  - name: main
    image: registry.test/busybox:1
    command: *report
    env: [{name: NAME, value: main}]
    volumeMounts: *work
    lifecycle: {preStop: {exec: {command: [sh, -c, 'sleep 1; printf "hook " >> /work/order']}}}
