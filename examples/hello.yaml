# One pod in a microVM of its own. The node selector and the toleration send it to the pool "default".
apiVersion: v1
kind: Pod
metadata:
  name: hello
spec:
  nodeSelector:
    vmpool.io/pool: default
  tolerations:
    - key: virtual-kubelet.io/provider
      value: vmpool
      effect: NoSchedule
  restartPolicy: Never
  containers:
    - name: main
      image: registry.test/busybox:1
      command: [sh, -c, 'echo "Hello from a microVM running Linux $(uname -r)"']
