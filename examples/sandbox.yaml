# A sandbox that is set up once, a snapshot of it, and three forks. Each fork serves the number that
# the original drew, under a host name of its own. The snapshot waits for the set-up, and the forks
# for the snapshot.
#
#   kubectl rollout status deployment forks
#   kubectl exec deployment/forks -c main -- sh -c 'hostname; wget -qO- localhost:8080'
#
# Without a manifest, for forks that nothing replaces:
#
#   kubectl vmpool fork sandbox --count 3
apiVersion: v1
kind: List
items:
  - apiVersion: v1
    kind: Pod
    metadata:
      name: sandbox
    # A fork's spec must match the original's.
    spec: &sandbox
      runtimeClassName: vmpool-default
      automountServiceAccountToken: false
      initContainers:
        - name: set-up
          image: registry.test/busybox:1
          command: [sh, -c, 'echo $RANDOM$RANDOM > /work/index.html']
          volumeMounts: &mounts
            - {name: work, mountPath: /work}
          resources: &size
            limits: {cpu: 250m, memory: 128Mi}
      containers:
        - name: main
          image: registry.test/busybox:1
          command: [sh, -c, 'httpd -p 8080 -h /work; trap "exit 0" TERM; sleep inf & wait']
          volumeMounts: *mounts
          resources: *size
      volumes:
        - name: work
          emptyDir: {}

  - apiVersion: vmpool.io/v1alpha1
    kind: VMSnapshot
    metadata:
      name: warm
    spec:
      podName: sandbox

  - apiVersion: apps/v1
    kind: Deployment
    metadata:
      name: forks
    spec:
      replicas: 3
      selector:
        matchLabels: {app: forks}
      template:
        metadata:
          labels: {app: forks}
          annotations: {vmpool.io/restore-from: warm}
        spec: *sandbox
