# The pod's sysctls are set, and a container's cgroup shows its limits.
apiVersion: v1
kind: Pod
metadata:
  name: sysctls-and-limits
  annotations:
    expect/status: |
      {.status.phase}=Succeeded
    expect/log: |
      20000 30000
      80
      1
      cpu 40000 100000
      memory 100663296
spec:
  restartPolicy: Never
  securityContext:
    sysctls:
    - {name: net.ipv4.ip_local_port_range, value: 20000 30000}
    - {name: net/ipv4/ip_unprivileged_port_start, value: "80"}
    - {name: kernel.shm_rmid_forced, value: "1"}
  containers:
  - name: main
    image: registry.test/busybox:1
    resources: {limits: {cpu: 400m, memory: 96Mi}}
    command:
    - sh
    - -c
    - |
      cd /proc/sys; xargs < net/ipv4/ip_local_port_range; cat net/ipv4/ip_unprivileged_port_start kernel/shm_rmid_forced
      cd /sys/fs/cgroup
      echo cpu `cat cpu.max cpu/cpu.cfs_quota_us cpu/cpu.cfs_period_us 2>/dev/null`
      echo memory `cat memory.max memory/memory.limit_in_bytes 2>/dev/null`
