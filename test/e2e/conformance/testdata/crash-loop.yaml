# A container that keeps failing backs off, and its last run stays readable.
apiVersion: v1
kind: Pod
metadata:
  name: crash-loop
  annotations:
    expect/steps: |
      - await: |
          {.status.containerStatuses[0].restartCount}=1
          {.status.containerStatuses[0].state.waiting.reason}=CrashLoopBackOff
          {.status.containerStatuses[0].lastState.terminated.message}=run 2
    expect/status: |
      {.status.phase}=Running
      {.status.containerStatuses[0].restartCount}=2
      {.status.containerStatuses[0].ready}=true
      {.status.containerStatuses[0].lastState.terminated.exitCode}=3
    expect/log: |
      run 3
    expect/previous-log: |
      run 2
    expect/events: BackOff
spec:
  volumes: [{name: work, emptyDir: {}}]
  containers:
  - name: main
    image: registry.test/busybox:1
    command:
    - sh
    - -c
    - |
      echo >> /work/runs; run=$(wc -l < /work/runs)
      echo "run $run"; printf "run $run" > /dev/termination-log
      [ $run = 3 ] && exec sleep 600
      sleep 2; exit 3
    volumeMounts: [{name: work, mountPath: /work}]
