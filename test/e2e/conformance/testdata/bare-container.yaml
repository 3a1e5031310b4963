# With no links and no token, a container has just the usual variables, devices, mounts and limits.
apiVersion: v1
kind: Pod
metadata:
  name: bare-container
  annotations:
    expect/status: |
      {.status.phase}=Succeeded
      {.status.qosClass}=BestEffort
    expect/log: |
      HOME HOSTNAME KUBERNETES_PORT KUBERNETES_PORT_443_TCP KUBERNETES_PORT_443_TCP_ADDR KUBERNETES_PORT_443_TCP_PORT KUBERNETES_PORT_443_TCP_PROTO KUBERNETES_SERVICE_HOST KUBERNETES_SERVICE_PORT KUBERNETES_SERVICE_PORT_HTTPS PATH
      no token
      pid 1 umask 0022 in /
      fd full mqueue null ptmx pts random shm stderr stdin stdout termination-log tty urandom zero
      shm 65536
      /proc/sys is read-only
      /sys is read-only
      keys 0
      box box.sub.<namespace>.svc.cluster.local
      <pod-ip> box.sub.<namespace>.svc.cluster.local box
      nameserver 10.96.0.10
      options ndots:2 edns0
      search <namespace>.svc.cluster.local svc.cluster.local cluster.local machines.test extra.example
      stdin ended
      through /dev/stdout
spec:
  restartPolicy: Never
  enableServiceLinks: false
  automountServiceAccountToken: false
  hostname: box
  subdomain: sub
  dnsConfig: {searches: [extra.example], options: [{name: ndots, value: "2"}, {name: edns0}]}
  containers:
  - name: main
    image: registry.test/busybox:1
    command:
    - sh
    - -c
    - |
      tr '\0' '\n' < /proc/1/environ | cut -d= -f1 | sort | xargs
      [ -e /var/run/secrets ] || echo no token
      echo pid $$$$ umask `umask` in $PWD
      ls /dev | grep -vx core | xargs
      df -k /dev/shm | awk 'NR == 2 {print "shm", $2}'
      for path in /proc/sys /sys; do grep -q " $path [a-z]* ro[, ]" /proc/mounts && echo $path is read-only; done
      echo keys `cat /proc/keys /proc/timer_list 2>/dev/null | wc -c`
      echo `cat /etc/hostname` `hostname -f`
      grep box /etc/hosts | xargs
      sed 's/edns0 ndots:2/ndots:2 edns0/' /etc/resolv.conf | sort
      cat; echo stdin ended
      echo through /dev/stdout > /dev/stdout
