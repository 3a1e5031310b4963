# fsGroup owns the volumes, supplemental groups are added, and a container overrides the pod.
apiVersion: v1
kind: Secret
metadata: {name: groups}
stringData: {key: hush}
---
apiVersion: v1
kind: Pod
metadata:
  name: groups
  annotations:
    expect/status: |
      {.status.phase}=Succeeded
    expect/log: |
      1001 3000 2000 4000 4001
      /work 2777 0:2000
      /memory 3777 0:2000
      /secret/key 440 0:2000
      /var/run/secrets/kubernetes.io/serviceaccount/token 640 1001:2000
      hush
spec:
  restartPolicy: Never
  securityContext: {runAsUser: 1000, runAsGroup: 3000, fsGroup: 2000, supplementalGroups: [4000, 4001], runAsNonRoot: true}
  volumes:
  - {name: work, emptyDir: {}}
  - {name: memory, emptyDir: {medium: Memory}}
  - {name: secret, secret: {secretName: groups, defaultMode: 0400}}
  containers:
  - name: main
    image: registry.test/busybox:1
    securityContext: {runAsUser: 1001}
    command:
    - sh
    - -c
    - |
      echo `id -u` `id -G`
      stat -Lc '%n %a %u:%g' /work /memory /secret/key /var/run/secrets/kubernetes.io/serviceaccount/token
      cat /secret/key; echo
    volumeMounts: [{name: work, mountPath: /work}, {name: memory, mountPath: /memory}, {name: secret, mountPath: /secret}]
