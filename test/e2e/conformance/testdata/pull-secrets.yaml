# Each pull secret is tried in turn.
apiVersion: v1
kind: Secret
metadata: {name: wrong}
type: kubernetes.io/dockerconfigjson
stringData:
  .dockerconfigjson: '{"auths": {"registry.test:5443": {"username": "user", "password": "guess"}}}'
---
apiVersion: v1
kind: Secret
metadata: {name: right}
type: kubernetes.io/dockerconfigjson
stringData:
  .dockerconfigjson: '{"auths": {"registry.test:5443": {"username": "user", "password": "sesame"}}}'
---
apiVersion: v1
kind: Pod
metadata:
  name: pull-secrets
  annotations:
    expect/status: |
      {.status.phase}=Succeeded
    expect/log: |
      private
spec:
  restartPolicy: Never
  imagePullSecrets: [{name: wrong}, {name: right}]
  containers:
  - {name: main, image: "registry.test:5443/conformance/private:1", imagePullPolicy: Always, command: [cat, /version]}
