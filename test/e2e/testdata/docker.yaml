apiVersion: v1
kind: ConfigMap
metadata: {name: build}
data:
  Dockerfile: |
    FROM base
    RUN mkdir /www && echo built > /www/index.html
    CMD ["httpd", "-f", "-h", "/www"]
---
apiVersion: v1
kind: Pod
metadata: {name: docker}
spec:
  nodeSelector: {vmpool.io/pool: default}
  tolerations: [{key: virtual-kubelet.io/provider, value: vmpool}]
  restartPolicy: Never
  volumes:
  - {name: storage, emptyDir: {}}
  - {name: build, configMap: {name: build}}
  containers:
  - name: docker
    image: registry.test/debian/docker:1
    # dockerd gives a containerd of its own only 15 seconds to start, which a busy emulator misses.
    command:
    - sh
    - -c
    - |
      mkdir -p /etc/containerd; echo 'disabled_plugins = ["cri"]' > /etc/containerd/config.toml
      containerd --root /var/lib/docker/daemon &
      until [ -S /run/containerd/containerd.sock ]; do sleep 1; done
      exec dockerd --containerd /run/containerd/containerd.sock
    securityContext: {privileged: true}
    resources: {limits: {memory: 512Mi}}
    volumeMounts: [{name: storage, mountPath: /var/lib/docker}, {name: build, mountPath: /build}]
    # Each run of the docker client costs the emulator seconds.
    startupProbe: {exec: {command: [grep, -q, docker.sock, /proc/net/unix]}, periodSeconds: 3, timeoutSeconds: 60, failureThreshold: 100}
