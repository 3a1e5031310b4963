# Mounts nest in any order, may be read-only or part of a volume, and memory volumes have a size.
apiVersion: v1
kind: ConfigMap
metadata: {name: volume-mounts}
data: {script: "#!/bin/sh\necho executable\n"}
binaryData: {bytes: AP8K}
---
apiVersion: v1
kind: Pod
metadata:
  name: volume-mounts
  annotations:
    expect/status: |
      {.status.phase}=Succeeded
    expect/log: |
      ./by-name/volume-mounts/b ./part/a
      read-only /view
      read-only /work/inner/config
      read-only /absent
      executable
      00 ff 0a
      750 644
      777 /work
      777 /part
      1777 /memory
      tmpfs 4096
      memory is full
      absent holds 0
      500
spec:
  restartPolicy: Never
  volumes:
  - {name: work, emptyDir: {}}
  - {name: memory, emptyDir: {medium: Memory, sizeLimit: 4Mi}}
  - {name: config, configMap: {name: volume-mounts, items: [{key: script, path: script, mode: 0750}, {key: bytes, path: deep/bytes}]}}
  - {name: absent, secret: {secretName: absent, optional: true}}
  - {name: info, downwardAPI: {items: [{path: cpu, resourceFieldRef: {containerName: main, resource: limits.cpu, divisor: 1m}}]}}
  containers:
  - name: main
    image: registry.test/busybox:1
    resources: {limits: {cpu: 500m}}
    env: [{name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}]
    command:
    - sh
    - -c
    - |
      touch /part/a /expression/b; cd /view; find ./by-name ./part -type f | xargs
      for dir in /view /work/inner/config /absent; do touch $dir/x 2>/dev/null || echo read-only $dir; done
      cd /work/inner/config; ./script; od -An -tx1 deep/bytes | xargs; stat -Lc %a script deep/bytes | xargs
      stat -c '%a %n' /work /part /memory
      df -k /memory | awk 'NR == 2 {print $1, $2}'
      dd if=/dev/zero of=/memory/fill bs=1M count=5 2>/dev/null || echo memory is full; rm /memory/fill
      echo absent holds `ls /absent | wc -l`
      cat /info/cpu; echo
    volumeMounts:
    - {name: config, mountPath: /work/inner/config}
    - {name: work, mountPath: /work}
    - {name: work, mountPath: /view, readOnly: true}
    - {name: work, mountPath: /part, subPath: part}
    - {name: work, mountPath: /expression, subPathExpr: by-name/$(POD)}
    - {name: memory, mountPath: /memory}
    - {name: absent, mountPath: /absent}
    - {name: info, mountPath: /info}
