# A pod that passes an emptyDir's size limit is evicted.
apiVersion: v1
kind: Pod
metadata:
  name: empty-dir-limit
  annotations:
    expect/status: |
      {.status.phase}=Failed
      {.status.reason}=Evicted
    expect/events: Evicted Killing
spec:
  terminationGracePeriodSeconds: 1
  volumes: [{name: work, emptyDir: {sizeLimit: 4Mi}}]
  containers:
  - name: main
    image: registry.test/busybox:1
    command: [sh, -c, "dd if=/dev/zero of=/work/fill bs=1M count=8 2>/dev/null; exec sleep 600"]
    volumeMounts: [{name: work, mountPath: /work}]
