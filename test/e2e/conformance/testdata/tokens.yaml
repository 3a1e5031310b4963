# Tokens are bound to the pod, have the audience and life asked for, and belong to the pod's user.
apiVersion: v1
kind: Pod
metadata:
  name: tokens
  annotations:
    expect/status: |
      {.status.phase}=Succeeded
    expect/log: |
      "aud":["vault"]
      "pod":{"name":"tokens","uid":"<uid>"}
      "sub":"system:serviceaccount:<namespace>:default"
      life 900
      token 600 1000
      ca.crt namespace token
      <namespace>
spec:
  restartPolicy: Never
  securityContext: {runAsUser: 1000}
  volumes: [{name: token, projected: {sources: [{serviceAccountToken: {path: token, audience: vault, expirationSeconds: 900}}]}}]
  containers:
  - name: main
    image: registry.test/busybox:1
    command:
    - sh
    - -c
    - |
      cd /vault; { cut -d. -f2 token | tr -d '\n' | tr _- /+; echo ==; } | base64 -d > /tmp/claims 2>/dev/null
      grep -oE '"aud":[^]]*]|"pod":[^}]*}|"sub":"[^"]*"' /tmp/claims
      grep -oE '"(exp|iat)":[0-9]*' /tmp/claims | cut -d: -f2 | xargs | awk '{print "life", $1 - $2}'
      stat -Lc '%n %a %u' token
      cd /var/run/secrets/kubernetes.io/serviceaccount; ls | xargs; cat namespace; echo
    volumeMounts: [{name: token, mountPath: /vault}]
