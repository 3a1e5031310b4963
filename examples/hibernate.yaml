# A pod that counts in memory. It goes on from the same number after a sleep:
#
#   kubectl annotate pod counter vmpool.io/hibernate=true --overwrite
#   kubectl wait pod counter --for condition=vmpool.io/Hibernated
#   kubectl annotate pod counter vmpool.io/hibernate=false --overwrite
#   kubectl wait pod counter --for condition=Ready
#   kubectl logs counter
apiVersion: v1
kind: Pod
metadata:
  name: counter
spec:
  runtimeClassName: vmpool-default
  containers:
    - name: main
      image: registry.test/busybox:1
      command: [sh, -c, 'trap "exit 0" TERM; n=0; while :; do n=$((n+1)); echo "$n at $(date +%T)"; sleep 1; done']
      resources:
        limits: {cpu: 250m, memory: 128Mi}
