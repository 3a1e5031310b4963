# activeDeadlineSeconds ends the pod. It leaves an emulated host time to build its first template.
apiVersion: v1
kind: Pod
metadata:
  name: deadline
  annotations:
    expect/status: |
      {.status.phase}=Failed
      {.status.reason}=DeadlineExceeded
spec:
  restartPolicy: Never
  activeDeadlineSeconds: 60
  terminationGracePeriodSeconds: 1
  containers:
  - name: main
    image: registry.test/busybox:1
    command:
    - sh
    - -c
    - |
      exec sleep 600
