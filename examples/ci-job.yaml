# A CI job in two shards. Each is root in a kernel of its own, so it can be privileged, as a Docker
# build needs, without that reaching its host.
#
#   kubectl wait job ci --for condition=Complete --timeout 5m
#   kubectl logs -l job-name=ci
apiVersion: batch/v1
kind: Job
metadata:
  name: ci
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0
  activeDeadlineSeconds: 600
  ttlSecondsAfterFinished: 3600
  # A lost host is no failure of the tests, so that shard runs again.
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget}]
  template:
    spec:
      runtimeClassName: vmpool-default
      restartPolicy: Never
      automountServiceAccountToken: false
      containers:
        - name: main
          image: registry.test/busybox:1
          securityContext: {privileged: true}
          command:
            - sh
            - -ec
            - |
              mkdir /build && mount -t tmpfs tmpfs /build && cd /build
              seq 1000 > input
              gzip < input | gunzip | cmp - input
              echo "shard $JOB_COMPLETION_INDEX passed on Linux $(uname -r)"
          resources:
            limits: {cpu: 500m, memory: 256Mi}
