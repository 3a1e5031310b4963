# Six web servers, spread over the pool's hosts, behind a Service. The RuntimeClass sends them to the
# pool "default".
apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
spec:
  replicas: 6
  selector:
    matchLabels: {app: web}
  template:
    metadata:
      labels: {app: web}
    spec:
      runtimeClassName: vmpool-default
      containers:
        - name: main
          image: registry.test/busybox:1
          command:
            - sh
            - -c
            - |
              hostname > /tmp/index.html
              httpd -p 8080 -h /tmp
              echo "serving as $(hostname)"
              trap 'exit 0' TERM
              sleep inf & wait
          ports:
            - containerPort: 8080
          readinessProbe:
            httpGet: {path: /, port: 8080}
            periodSeconds: 2
            timeoutSeconds: 5
          resources:
            limits: {cpu: 500m, memory: 128Mi}
---
apiVersion: v1
kind: Service
metadata:
  name: web
spec:
  selector: {app: web}
  ports:
    - {port: 80, targetPort: 8080}
