# For `promtool test rules`, beside the rules of the pool "blue". Each alert is shown to fire, and to
# keep quiet in the case that looks most like it.
rule_files: [rules.yaml]
evaluation_interval: 1m
tests:
  - name: a handover is no outage, and another pool's leader is no help
    interval: 1m
    input_series:
      - {series: 'vmpool_leader{pool="blue", instance="a"}', values: 1 1 0x20}
      - {series: 'vmpool_leader{pool="blue", instance="b"}', values: 0 0 0 1 1 1 0x16}
      - {series: 'vmpool_leader{pool="green", instance="c"}', values: 1x22}
    alert_rule_test:
      - {alertname: VMPoolNoLeader, eval_time: 2m}
      - {alertname: VMPoolNoLeader, eval_time: 5m}
      - alertname: VMPoolNoLeader
        eval_time: 9m
        exp_alerts: &noLeader
          - exp_labels: {pool: blue, severity: critical}
            exp_annotations:
              summary: Pool blue has no leader, or its controllers are not scraped.
              description: VMs run on, but no pod starts, and Kubernetes takes the pool's pods out of their Services.

  - name: controllers that are gone leave no series
    interval: 1m
    input_series:
      - {series: 'vmpool_leader{pool="blue"}', values: 1 stale}
    alert_rule_test:
      - {alertname: VMPoolNoLeader, eval_time: 4m, exp_alerts: *noLeader}

  - name: a host stays lost through the steps of giving it up, until it is declared dead
    interval: 1m
    input_series:
      - {series: 'vmpool_host_leases{pool="blue", reason="Witnessed"}', values: 3x40}
      - {series: 'vmpool_host_leases{pool="blue", reason="Revoked"}', values: 0 0 1 0x37}
      - {series: 'vmpool_host_leases{pool="blue", reason="Expired"}', values: 0 0 0 1 1 0x35}
      - {series: 'vmpool_host_leases{pool="blue", reason="DeclaredDead"}', values: 0 0 0 0 0 1x35}
      - {series: 'vmpool_hosts{pool="blue", state="cordoned"}', values: 2x40}
      - {series: 'vmpool_hosts{pool="blue", state="not_ready"}', values: 0 0 1x38}
    alert_rule_test:
      - {alertname: VMPoolHostLost, eval_time: 1m}
      - alertname: VMPoolHostLost
        eval_time: 3m
        exp_alerts:
          - exp_labels: {pool: blue, severity: critical}
            exp_annotations:
              summary: "Lost hosts in pool blue: 1."
              description: "`kubectl vmpool hosts -o wide` names them. Mend each, or remove it with --dead once it is off."
      - {alertname: VMPoolHostLost, eval_time: 6m}
      - {alertname: VMPoolHostNotReady, eval_time: 31m}
      - alertname: VMPoolHostNotReady
        eval_time: 33m
        exp_alerts:
          - exp_labels: {pool: blue, severity: warning}
            exp_annotations:
              summary: "Hosts of pool blue that cannot take pods: 1."
              description: "`kubectl vmpool hosts -o wide` gives the cause."

  - name: pods wait on through a change of leader
    interval: 1m
    input_series:
      - {series: 'vmpool_pods_waiting{pool="blue", instance="a"}', values: 2x7 stale}
      - {series: 'vmpool_pods_waiting{pool="blue", instance="b"}', values: _x8 2x10}
    alert_rule_test:
      - {alertname: VMPoolPodsWaiting, eval_time: 14m}
      - alertname: VMPoolPodsWaiting
        eval_time: 16m
        exp_alerts:
          - exp_labels: {pool: blue, severity: warning}
            exp_annotations:
              summary: "Pods that wait for room in pool blue: 2."
              description: "`kubectl vmpool status` names them, and `kubectl vmpool why POD` gives each host's reason."

  - name: snapshots lack copies, and then have none
    interval: 1m
    input_series:
      - {series: 'vmpool_snapshots{pool="blue", state="durable"}', values: 9x30}
      - {series: 'vmpool_snapshots{pool="blue", state="degraded"}', values: 3x20 0x10}
      - {series: 'vmpool_snapshots{pool="blue", state="unavailable"}', values: 0x20 3x10}
    alert_rule_test:
      - {alertname: VMPoolTooFewSnapshotCopies, eval_time: 10m}
      - alertname: VMPoolTooFewSnapshotCopies
        eval_time: 16m
        exp_alerts:
          - exp_labels: {pool: blue, severity: warning}
            exp_annotations:
              summary: "Snapshots and hibernated pods with too few copies in pool blue: 3."
              description: The loss of another host may lose them. Bring a host back, add one, or free disk on one.
      - {alertname: VMPoolSnapshotUnavailable, eval_time: 20m}
      - alertname: VMPoolSnapshotUnavailable
        eval_time: 28m
        exp_alerts:
          - exp_labels: {pool: blue, severity: critical}
            exp_annotations:
              summary: "Snapshots and hibernated pods with no copy that answers in pool blue: 3."
              description: They cannot be woken or forked. Keep the disks of the hosts that are lost.

  - name: volumes that are lost and that are unavailable count together
    interval: 1m
    input_series:
      - {series: 'vmpool_volumes{pool="blue", state="Attached"}', values: 9x20}
      - {series: 'vmpool_volumes{pool="blue", state="Lost"}', values: 0x10 1x10}
      - {series: 'vmpool_volumes{pool="blue", state="Unavailable"}', values: 0x10 2x10}
    alert_rule_test:
      - {alertname: VMPoolVolumeUnavailable, eval_time: 10m}
      - alertname: VMPoolVolumeUnavailable
        eval_time: 18m
        exp_alerts:
          - exp_labels: {pool: blue, severity: critical}
            exp_annotations:
              summary: "Volumes whose newest data is on a host that does not answer in pool blue: 3."
              description: Their pods wait, and say how to go on from an older copy. Keep the disks of the hosts that are lost.

  - name: a long drain of short moves is not stuck, and one long move is
    interval: 1m
    input_series:
      - {series: 'vmpool_oldest_move_seconds{pool="blue"}', values: 20x29 0+60x20}
    alert_rule_test:
      - {alertname: VMPoolMoveStuck, eval_time: 29m}
      - alertname: VMPoolMoveStuck
        eval_time: 46m
        exp_alerts:
          - exp_labels: {pool: blue, severity: warning}
            exp_annotations:
              summary: A move in pool blue has gone on for 16m 0s.
              description: It copies slowly, keeps failing or has no target. See `kubectl vmpool pods -A -o wide` and `kubectl vmpool hosts -o wide`.

  - name: a host that emulates joins
    interval: 1m
    input_series:
      - {series: 'vmpool_hosts_emulating{pool="blue"}', values: 0x9 1x10}
      - {series: 'vmpool_hosts_emulating{pool="green"}', values: 4x20}
    alert_rule_test:
      - {alertname: VMPoolEmulationInUse, eval_time: 9m}
      - alertname: VMPoolEmulationInUse
        eval_time: 16m
        exp_alerts:
          - exp_labels: {pool: blue, severity: warning}
            exp_annotations:
              summary: "Hosts of pool blue that run VMs without KVM: 1."
              description: Emulation is no security boundary. `kubectl vmpool hosts -o wide` names them.

  - name: only a certificate that is near its end and not renewed counts
    interval: 1m
    input_series:
      - {series: 'vmpool_host_certificate_expiry_timestamp_seconds{pool="blue", host="stuck"}', values: 90000x130}
      - {series: 'vmpool_host_certificate_expiry_timestamp_seconds{pool="blue", host="short-lived"}', values: 7200+60x130}
      - {series: 'vmpool_host_certificate_expiry_timestamp_seconds{pool="blue", host="far-off"}', values: 604800x130}
      - {series: 'vmpool_kubelet_certificate_expiry_timestamp_seconds{pool="blue", instance="a"}', values: 93600x130}
      - {series: 'vmpool_kubelet_certificate_expiry_timestamp_seconds{pool="blue", instance="b"}', values: 31536000x130}
    alert_rule_test:
      - alertname: VMPoolHostCertificateExpiring
        eval_time: 60m
        exp_alerts:
          - exp_labels: {pool: blue, severity: warning, host: stuck}
            exp_annotations:
              summary: Host stuck does not renew its certificate, which has 1d 0h 0m 0s left.
              description: It cannot reach the controllers' enrolment port, or is refused there. hostd's log has the cause.
      - {alertname: VMPoolKubeletCertificateExpiring, eval_time: 30m}
      - alertname: VMPoolKubeletCertificateExpiring
        eval_time: 120m
        exp_alerts:
          - exp_labels: {pool: blue, severity: warning}
            exp_annotations:
              summary: The certificate for logs and exec in pool blue has 1d 0h 0m 0s left.
              description: Renew its Secret, or approve the controllers' signing requests.
