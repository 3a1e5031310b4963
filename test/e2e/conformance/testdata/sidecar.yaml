# A native sidecar is up before the main container, is reached on localhost, and does not hold the pod open.
apiVersion: v1
kind: Pod
metadata:
  name: sidecar
  annotations:
    expect/status: |
      {.status.phase}=Succeeded
    expect/log: |
      from the sidecar
    expect/timing-dependent-events: Unhealthy
spec:
  restartPolicy: Never
  initContainers:
  - name: side
    image: registry.test/busybox:1
    command:
    - sh
    - -c
    - |
      mkdir /www; echo from the sidecar > /www/hello; trap exit TERM; httpd -f -p 8080 -h /www & wait
    restartPolicy: Always
    startupProbe: {tcpSocket: {port: 8080}, periodSeconds: 1, failureThreshold: 60}
  containers:
  - name: main
    image: registry.test/busybox:1
    command:
    - sh
    - -c
    - |
      wget -qO- http://127.0.0.1:8080/hello
