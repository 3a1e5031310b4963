# A Prometheus rule file for one pool, whose name takes the place of POOL.
groups:
  - name: vmpool-POOL
    rules:
      - alert: VMPoolNoLeader
        expr: absent(vmpool_leader{pool="POOL"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Pool POOL has no leader, or its controllers are not scraped.
          description: VMs run on, but no pod starts, and Kubernetes takes the pool's pods out of their Services.

      - alert: VMPoolHostLost
        expr: sum by (pool) (vmpool_host_leases{pool="POOL", reason=~"Silent|LeaderBlind|Revoked|Expired"}) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Lost hosts in pool POOL: {{ $value }}."
          description: "`kubectl vmpool hosts -o wide` names them. Mend each, or remove it with --dead once it is off."

      - alert: VMPoolHostNotReady
        expr: max by (pool) (vmpool_hosts{pool="POOL", state="not_ready"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Hosts of pool POOL that cannot take pods: {{ $value }}."
          description: "`kubectl vmpool hosts -o wide` gives the cause."

      - alert: VMPoolPodsWaiting
        expr: max by (pool) (vmpool_pods_waiting{pool="POOL"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Pods that wait for room in pool POOL: {{ $value }}."
          description: "`kubectl vmpool status` names them, and `kubectl vmpool why POD` gives each host's reason."

      - alert: VMPoolTooFewSnapshotCopies
        expr: max by (pool) (vmpool_snapshots{pool="POOL", state="degraded"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Snapshots and hibernated pods with too few copies in pool POOL: {{ $value }}."
          description: The loss of another host may lose them. Bring a host back, add one, or free disk on one.

      - alert: VMPoolSnapshotUnavailable
        expr: max by (pool) (vmpool_snapshots{pool="POOL", state="unavailable"}) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Snapshots and hibernated pods with no copy that answers in pool POOL: {{ $value }}."
          description: They cannot be woken or forked. Keep the disks of the hosts that are lost.

      - alert: VMPoolVolumeUnavailable
        expr: sum by (pool) (max by (pool, state) (vmpool_volumes{pool="POOL", state=~"Lost|Unavailable"})) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Volumes whose newest data is on a host that does not answer in pool POOL: {{ $value }}."
          description: Their pods wait, and say how to go on from an older copy. Keep the disks of the hosts that are lost.

      - alert: VMPoolMoveStuck
        expr: max by (pool) (vmpool_oldest_move_seconds{pool="POOL"}) > 15 * 60
        labels: {severity: warning}
        annotations:
          summary: A move in pool POOL has gone on for {{ $value | humanizeDuration }}.
          description: It copies slowly, keeps failing or has no target. See `kubectl vmpool pods -A -o wide` and `kubectl vmpool hosts -o wide`.

      - alert: VMPoolEmulationInUse
        expr: max by (pool) (vmpool_hosts_emulating{pool="POOL"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Hosts of pool POOL that run VMs without KVM: {{ $value }}."
          description: Emulation is no security boundary. `kubectl vmpool hosts -o wide` names them.

      # A host renews every few minutes, so one that still does is well however short its certificates are.
      - alert: VMPoolHostCertificateExpiring
        expr: >-
          vmpool_host_certificate_expiry_timestamp_seconds{pool="POOL"} - time() < 3 * 86400
          and changes(vmpool_host_certificate_expiry_timestamp_seconds{pool="POOL"}[30m]) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Host {{ $labels.host }} does not renew its certificate, which has {{ $value | humanizeDuration }} left.
          description: It cannot reach the controllers' enrolment port, or is refused there. hostd's log has the cause.

      - alert: VMPoolKubeletCertificateExpiring
        expr: min by (pool) (vmpool_kubelet_certificate_expiry_timestamp_seconds{pool="POOL"}) - time() < 7 * 86400
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: The certificate for logs and exec in pool POOL has {{ $value | humanizeDuration }} left.
          description: Renew its Secret, or approve the controllers' signing requests.
