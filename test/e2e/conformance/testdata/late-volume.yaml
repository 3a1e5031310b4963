# A pod whose volume has no source waits, and starts when the source appears.
apiVersion: v1
kind: Pod
metadata:
  name: late-volume
  annotations:
    expect/steps: |
      - event: FailedMount
      - await: '{.status.containerStatuses[0].state.waiting.reason}=ContainerCreating'
      - kubectl: [create, configmap, late-volume, --from-literal=key=arrived]
    expect/status: |
      {.status.phase}=Succeeded
    expect/log: arrived
spec:
  restartPolicy: Never
  volumes: [{name: config, configMap: {name: late-volume}}]
  containers:
  - {name: main, image: registry.test/busybox:1, command: [cat, /config/key], volumeMounts: [{name: config, mountPath: /config}]}
