# A pod whose pull secret the registry refuses keeps waiting.
apiVersion: v1
kind: Secret
metadata: {name: outdated}
type: kubernetes.io/dockerconfigjson
stringData:
  .dockerconfigjson: '{"auths": {"registry.test:5443": {"username": "user", "password": "guess"}}}'
---
apiVersion: v1
kind: Pod
metadata:
  name: wrong-pull-secret
  annotations:
    expect/status: |
      {.status.phase}=Pending
      {.status.containerStatuses[0].state.waiting.reason}=ImagePullBackOff
spec:
  restartPolicy: Never
  imagePullSecrets: [{name: outdated}]
  containers:
  - {name: main, image: "registry.test:5443/conformance/private:1", imagePullPolicy: Always}
