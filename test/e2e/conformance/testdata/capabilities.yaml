# Containers get the usual capabilities, and can add, drop, forbid escalation and ask for seccomp.
apiVersion: v1
kind: Pod
metadata:
  name: capabilities
  annotations:
    expect/status: |
      {.status.phase}=Succeeded
    expect/log.usual: |
      CapPrm: 00000000a80425fb CapEff: 00000000a80425fb CapBnd: 00000000a80425fb CapAmb: 0000000000000000 NoNewPrivs: 0
      can't mount
      can't read a new device
    expect/log.changed: |
      CapPrm: 0000000000001400 CapEff: 0000000000001400 CapBnd: 0000000000001400 CapAmb: 0000000000000000 NoNewPrivs: 0
    expect/log.restricted: |
      CapPrm: 0000000000000000 CapEff: 0000000000000000 CapBnd: 00000000a80425fb CapAmb: 0000000000000000 NoNewPrivs: 1
      Seccomp: 2
      can't unshare
    expect/log.privileged: |
      mounted
      0
spec:
  restartPolicy: Never
  initContainers:
  - name: usual
    image: registry.test/busybox:1
    env: &show [{name: SHOW, value: "grep -E '^(Cap[PEBA]|NoNewPrivs)' /proc/self/status | xargs"}]
    command:
    - sh
    - -c
    - |
      $(SHOW)
      mount -t tmpfs none /tmp 2>/dev/null || echo "can't mount"
      mknod /dev/loop-control c 10 237; (: < /dev/loop-control) 2>/dev/null || echo "can't read a new device"
  - name: changed
    image: registry.test/busybox:1
    env: *show
    command: [sh, -c, $(SHOW)]
    securityContext: {capabilities: {drop: [ALL], add: [NET_ADMIN, NET_BIND_SERVICE]}}
  - name: restricted
    image: registry.test/busybox:1
    env: *show
    command: [sh, -c, "$(SHOW); grep Seccomp: /proc/self/status | xargs; unshare -U true 2>/dev/null || echo \"can't unshare\""]
    securityContext: {runAsUser: 1000, allowPrivilegeEscalation: false, seccompProfile: {type: RuntimeDefault}}
  containers:
  - name: privileged
    image: registry.test/busybox:1
    command: [sh, -c, "mount -t tmpfs none /tmp && echo mounted; grep -c ' /proc/sys ' /proc/mounts; true"]
    securityContext: {privileged: true}
