# HTTP, HTTPS, TCP and gRPC probes pass and fail with the server, and HTTP hooks reach it.
apiVersion: v1
kind: Pod
metadata:
  name: network-probes
  annotations:
    expect/steps: |
      - await: '{.status.conditions[?(@.type=="Ready")].status}=True'
      - {container: tcp, exec: "wget -qO- 127.0.0.1:8080/hooks", output: "started\n"}
      - {container: tcp, exec: "wget -qO- 127.0.0.1:8080/fail"}
    expect/status: |
      {.status.containerStatuses[*].ready}=false false false false
      {.status.containerStatuses[*].restartCount}=0 0 0 0
    expect/events: Unhealthy
spec:
  initContainers:
  - name: server
    image: registry.test/conformance/server:1
    restartPolicy: Always
    lifecycle: {postStart: {exec: {command: [sh, -c, "until wget -qO- 127.0.0.1:8080/hooks; do sleep 1; done"]}}}
    resources: &small {limits: {memory: 48Mi}}
  containers:
  - name: grpc
    image: registry.test/busybox:1
    command: &idle [sleep, "600"]
    resources: *small
    readinessProbe: {grpc: {port: 9090, service: app}, periodSeconds: 2, timeoutSeconds: 20, failureThreshold: 1}
  - name: http
    image: registry.test/busybox:1
    command: *idle
    resources: *small
    lifecycle: {postStart: {httpGet: {port: 8080, path: "/hooks?add=started"}}}
    readinessProbe:
      httpGet: {port: 8080, path: "/redirect?to=/health", httpHeaders: [{name: Host, value: app.test}, {name: X-Token, value: open}]}
      periodSeconds: 2
      timeoutSeconds: 20
      successThreshold: 2
      failureThreshold: 2
  - name: https
    image: registry.test/busybox:1
    command: *idle
    resources: *small
    ports: [{name: secure, containerPort: 8443}]
    readinessProbe:
      httpGet: {scheme: HTTPS, port: secure, path: /health, httpHeaders: [{name: Host, value: app.test}, {name: X-Token, value: open}]}
      periodSeconds: 2
      timeoutSeconds: 20
      failureThreshold: 1
  - name: tcp
    image: registry.test/busybox:1
    command: *idle
    resources: *small
    readinessProbe: {tcpSocket: {port: 7070}, periodSeconds: 2, timeoutSeconds: 20, failureThreshold: 1}
