# A dev VM. Its one process counts in memory, and goes on from the same number after a sleep or a move.
#
#   kubectl exec -it dev -- sh
#   kubectl vmpool hibernate dev
#   kubectl vmpool wake dev
#   kubectl logs dev
apiVersion: v1
kind: Pod
metadata:
  name: dev
spec:
  runtimeClassName: vmpool-default
  containers:
    - name: main
      image: registry.test/busybox:1
      command: [sh, -c, 'trap "exit 0" TERM; n=0; while :; do n=$((n+1)); echo "$n at $(date +%T)"; sleep 1; done']
      workingDir: /workspace
      volumeMounts:
        - {name: workspace, mountPath: /workspace}
      resources:
        limits: {cpu: 500m, memory: 256Mi}
  volumes:
    - name: workspace
      emptyDir: {sizeLimit: 1Gi}
