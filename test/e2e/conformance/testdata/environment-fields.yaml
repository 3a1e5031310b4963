# Every fieldRef and resourceFieldRef has its value.
apiVersion: v1
kind: ServiceAccount
metadata: {name: environment-fields}
---
apiVersion: v1
kind: Pod
metadata:
  name: environment-fields
  labels: {tier: gold}
  annotations:
    note: "two words"
    expect/status: |
      {.status.phase}=Succeeded
      {.status.qosClass}=Burstable
    expect/log: |
      environment-fields <namespace> <uid> <node> environment-fields
      <pod-ip> <pod-ip> <host-ip> <host-ip>
      gold|two words||
      1 750 250 134217728 68 1024 1
      32 0
spec:
  restartPolicy: Never
  serviceAccountName: environment-fields
  initContainers:
  - name: other
    image: registry.test/busybox:1
    # Without a limit of its own, a container is told what the node has.
    command: [test, $(LIMIT), -gt, "32"]
    env: [{name: LIMIT, valueFrom: {resourceFieldRef: {resource: limits.memory, divisor: 1Mi}}}]
    resources: {requests: {memory: 32Mi}}
  containers:
  - name: main
    image: registry.test/busybox:1
    command:
    - sh
    - -c
    - |
      echo $NAME $NAMESPACE $POD_UID $NODE $ACCOUNT
      echo $POD_IP $POD_IPS $HOST_IP $HOST_IPS
      echo "$LABEL|$NOTE|${ABSENT-unset}|"
      echo $CORES $CPU $CPU_REQUEST $MEMORY $MEMORY_REQUEST $DISK $DISK_REQUEST
      echo $OTHER $OTHER_CPU
    resources:
      requests: {cpu: 250m, memory: 64Mi, ephemeral-storage: 1Mi}
      limits: {cpu: 750m, memory: 128Mi, ephemeral-storage: 1Gi}
    env:
    - {name: NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
    - {name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
    - {name: POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
    - {name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
    - {name: ACCOUNT, valueFrom: {fieldRef: {fieldPath: spec.serviceAccountName}}}
    - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
    - {name: POD_IPS, valueFrom: {fieldRef: {fieldPath: status.podIPs}}}
    - {name: HOST_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
    - {name: HOST_IPS, valueFrom: {fieldRef: {fieldPath: status.hostIPs}}}
    - {name: LABEL, valueFrom: {fieldRef: {fieldPath: "metadata.labels['tier']"}}}
    - {name: NOTE, valueFrom: {fieldRef: {fieldPath: "metadata.annotations['note']"}}}
    - {name: ABSENT, valueFrom: {fieldRef: {fieldPath: "metadata.labels['absent']"}}}
    - {name: CORES, valueFrom: {resourceFieldRef: {resource: limits.cpu}}}
    - {name: CPU, valueFrom: {resourceFieldRef: {resource: limits.cpu, divisor: 1m}}}
    - {name: CPU_REQUEST, valueFrom: {resourceFieldRef: {resource: requests.cpu, divisor: 1m}}}
    - {name: MEMORY, valueFrom: {resourceFieldRef: {resource: limits.memory}}}
    - {name: MEMORY_REQUEST, valueFrom: {resourceFieldRef: {resource: requests.memory, divisor: 1M}}}
    - {name: DISK, valueFrom: {resourceFieldRef: {resource: limits.ephemeral-storage, divisor: 1Mi}}}
    - {name: DISK_REQUEST, valueFrom: {resourceFieldRef: {resource: requests.ephemeral-storage, divisor: 1Mi}}}
    - {name: OTHER, valueFrom: {resourceFieldRef: {containerName: other, resource: requests.memory, divisor: 1Mi}}}
    - {name: OTHER_CPU, valueFrom: {resourceFieldRef: {containerName: other, resource: requests.cpu}}}
