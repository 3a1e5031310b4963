# A pod whose writable layer passes its ephemeral-storage limit is evicted.
apiVersion: v1
kind: Pod
metadata:
  name: storage-limit
  annotations:
    expect/status: |
      {.status.phase}=Failed
      {.status.reason}=Evicted
    expect/events: Evicted Killing
spec:
  terminationGracePeriodSeconds: 1
  containers:
  - name: main
    image: registry.test/busybox:1
    command: [sh, -c, "dd if=/dev/zero of=/fill bs=1M count=8 2>/dev/null; exec sleep 600"]
    resources: {limits: {ephemeral-storage: 4Mi}}
