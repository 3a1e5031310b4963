# Later sources win, optional ones may be missing, $(VAR) expands, and Services become variables.
apiVersion: v1
kind: ConfigMap
metadata: {name: environment-sources}
data: {A: map, B: map, C: map, odd.key-1: odd, RAW: $(A)}
---
apiVersion: v1
kind: Secret
metadata: {name: environment-sources}
stringData: {B: secret, C: secret, LINES: "one\ntwo=2"}
---
apiVersion: v1
kind: Service
metadata: {name: linked-db}
spec: {ports: [{name: sql-main, port: 5432}, {name: stats, port: 8125, protocol: UDP}]}
---
apiVersion: v1
kind: Service
metadata: {name: linked-headless}
spec: {clusterIP: None, ports: [{port: 80}]}
---
apiVersion: v1
kind: Pod
metadata:
  name: environment-sources
  annotations:
    expect/status: |
      {.status.phase}=Succeeded
    expect/log: |
      map secret env unset unset $(A)
      map-env $(LATER) $(A) $map $(UNKNOWN) 5432 $(A
      one
      two=2
      odd.key-1=odd
      LINKED_DB_PORT=tcp://IP:5432
      LINKED_DB_PORT_5432_TCP=tcp://IP:5432
      LINKED_DB_PORT_5432_TCP_ADDR=IP
      LINKED_DB_PORT_5432_TCP_PORT=5432
      LINKED_DB_PORT_5432_TCP_PROTO=tcp
      LINKED_DB_PORT_8125_UDP=udp://IP:8125
      LINKED_DB_PORT_8125_UDP_ADDR=IP
      LINKED_DB_PORT_8125_UDP_PORT=8125
      LINKED_DB_PORT_8125_UDP_PROTO=udp
      LINKED_DB_SERVICE_HOST=IP
      LINKED_DB_SERVICE_PORT=5432
      LINKED_DB_SERVICE_PORT_SQL_MAIN=5432
      LINKED_DB_SERVICE_PORT_STATS=8125
    expect/log.expand: |
      one $(A) $(PATH) two
spec:
  restartPolicy: Never
  initContainers:
  - name: expand
    image: registry.test/busybox:1
    command: [echo, $(A), $$(A), $(PATH)]
    args: [$(B)]
    env: [{name: A, value: one}, {name: B, value: lost}, {name: B, value: two}]
  containers:
  - name: main
    image: registry.test/busybox:1
    command:
    - sh
    - -c
    - |
      echo $A $B $C ${NO_KEY-unset} ${NO_SECRET-unset} $RAW
      echo "$EXPANDED"; echo "$KEY"
      tr '\0' '\n' < /proc/1/environ | grep ^odd
      env | grep ^LINKED_ | sed "s/$LINKED_DB_SERVICE_HOST/IP/" | sort -t= -k1,1
    envFrom:
    - configMapRef: {name: environment-sources}
    - secretRef: {name: environment-sources}
    - configMapRef: {name: absent, optional: true}
    - secretRef: {name: absent, optional: true}
    env:
    - {name: C, value: env}
    - {name: EXPANDED, value: "$(A)-$(C) $(LATER) $$(A) $$$(A) $(UNKNOWN) $(LINKED_DB_SERVICE_PORT) $(A"}
    - {name: LATER, value: late}
    - {name: KEY, valueFrom: {secretKeyRef: {name: environment-sources, key: LINES}}}
    - {name: NO_KEY, valueFrom: {configMapKeyRef: {name: environment-sources, key: absent, optional: true}}}
    - {name: NO_SECRET, valueFrom: {secretKeyRef: {name: absent, key: absent, optional: true}}}
