apiVersion: v1
kind: ConfigMap
metadata: {name: nginx}
data:
  nginx.conf: |
    daemon off;
    pid /tmp/nginx.pid;
    user nobody nogroup;
    events {}
    http {
      access_log /dev/stdout;
      server {
        listen 80;
        root /srv/site;
        location = /alive { access_log off; return 204; }
      }
    }
---
apiVersion: v1
kind: ConfigMap
metadata: {name: site}
data: {index.html: first page, ready: "yes"}
---
apiVersion: v1
kind: Pod
metadata: {name: nginx}
spec:
  nodeSelector: {vmpool.io/pool: default}
  tolerations: [{key: virtual-kubelet.io/provider, value: vmpool}]
  volumes:
  - {name: config, configMap: {name: nginx}}
  - {name: site, configMap: {name: site}}
  containers:
  - name: nginx
    image: registry.test/debian/nginx:1
    command: [nginx]
    ports: [{name: http, containerPort: 80}]
    volumeMounts:
    - {name: config, mountPath: /etc/nginx/nginx.conf, subPath: nginx.conf}
    - {name: site, mountPath: /srv/site}
    startupProbe: {tcpSocket: {port: http}, periodSeconds: 1, failureThreshold: 200}
    livenessProbe: {httpGet: {port: http, path: /alive}, periodSeconds: 2, timeoutSeconds: 30}
    readinessProbe: {httpGet: {port: http, path: /ready}, periodSeconds: 1, timeoutSeconds: 30, failureThreshold: 1}
