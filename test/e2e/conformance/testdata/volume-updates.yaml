# Changes to ConfigMaps, Secrets and labels arrive by a swap of ..data. A subPath mount keeps what it had.
apiVersion: v1
kind: ConfigMap
metadata: {name: volume-updates}
data: {changed: old, removed: old}
---
apiVersion: v1
kind: Secret
metadata: {name: volume-updates}
stringData: {key: old}
---
apiVersion: v1
kind: Pod
metadata:
  name: volume-updates
  labels: {tier: old}
  annotations:
    expect/steps: |
      - await: '{.status.conditions[?(@.type=="Ready")].status}=True'
      - exec: readlink /config/..data > /tmp/before
      - kubectl: [patch, configmap, volume-updates, -p, '{"data":{"changed":"new","removed":null,"added":"new"}}']
      - kubectl: [patch, secret, volume-updates, -p, '{"stringData":{"key":"new"}}']
      - kubectl: [create, configmap, volume-updates-optional, --from-literal=late=new]
      - exec: grep -H . /config/* /secret/* /projected/changed /projected/late /single
        output: |
          /config/added:new
          /config/changed:new
          /secret/key:new
          /projected/changed:new
          /projected/late:new
          /single:old
      - exec: readlink /config/changed; readlink /config/..data | cmp -s - /tmp/before || echo swapped; ls -A /config | wc -l
        output: "..data/changed\nswapped\n4\n"
      - kubectl: [label, pod, volume-updates, tier=new, --overwrite]
      - {exec: cat /projected/tier; echo " $TIER", output: "new old\n"}
    expect/status: |
      {.status.containerStatuses[0].restartCount}=0
spec:
  volumes:
  - {name: config, configMap: {name: volume-updates}}
  - {name: secret, secret: {secretName: volume-updates}}
  - name: projected
    projected:
      sources:
      - configMap: {name: volume-updates}
      - configMap: {name: volume-updates-optional, optional: true}
      - downwardAPI: {items: [{path: tier, fieldRef: {fieldPath: "metadata.labels['tier']"}}]}
  containers:
  - name: main
    image: registry.test/busybox:1
    command: [sleep, "600"]
    env: [{name: TIER, valueFrom: {fieldRef: {fieldPath: "metadata.labels['tier']"}}}]
    volumeMounts:
    - {name: config, mountPath: /config}
    - {name: config, mountPath: /single, subPath: changed}
    - {name: secret, mountPath: /secret}
    - {name: projected, mountPath: /projected}
