# Containers share the network, IPC and /dev/shm, but not processes. A terminal is given on request.
apiVersion: v1
kind: Pod
metadata:
  name: separate-processes
  annotations:
    expect/status: |
      {.status.phase}=Succeeded
    expect/log: |
      same ipc
      same net
      same uts
    expect/log.terminal: "/dev/pts/0 xterm\n"
spec:
  restartPolicy: Never
  containers:
  - name: main
    image: registry.test/busybox:1
    command:
    - sh
    - -c
    - |
      until [ -e /dev/shm/written ]; do sleep 1; done
      for kind in ipc mnt net pid uts; do grep -qF `readlink /proc/1/ns/$kind` /dev/shm/namespaces && echo same $kind; done
      touch /dev/shm/read
  - name: terminal
    image: registry.test/busybox:1
    stdin: true
    tty: true
    command:
    - sh
    - -c
    - |
      echo `tty` $TERM; ls -l /proc/1/ns > /dev/shm/namespaces; touch /dev/shm/written
      until [ -e /dev/shm/read ]; do sleep 1; done
