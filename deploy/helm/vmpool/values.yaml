# The pool's name. Its Node and RuntimeClass are named vmpool-<pool>. One release is one pool:
# to rename it, uninstall first.
pool: default

image:
  # Where `make images` pushed, such as registry.example.com/vmpool. Required.
  registry: ""
  # Empty means the chart's appVersion.
  tag: ""
  # Pins the controller's image, as sha256:...
  controllerDigest: ""
  # Pins hostd's image.
  hostdDigest: ""
  # Pins the gateway's image.
  gatewayDigest: ""
  # Always, IfNotPresent or Never.
  pullPolicy: IfNotPresent
  # Names of Secrets in the release's namespace.
  pullSecrets: []

controller:
  # One leads, and the others stand by.
  replicas: 2
  # Lets evictions take only one replica at a time.
  disruptionBudget: true
  # For clusters whose API server cannot reach pod addresses, which logs and exec need. The ports
  # below must then be free on the node; its kubelet has 10250.
  hostNetwork: false
  # A kubernetes.io/tls Secret for the kubelet API. Without it or servingCsr, the certificate is self-signed.
  servingCertificateSecret: ""
  # The CAs, in PEM, of the kubelet API's clients. Empty means the cluster's client CA.
  clientCA: ""
  # More CAs, in PEM, to trust for settings.snapshotRegistry. The controller passes them to the hosts.
  snapshotRegistryCA: ""

  # The flags of `pool`, in camel case. An empty value leaves the flag out.
  settings:
    # Pods' addresses. It may overlap no other pool's range, and no range of the cluster.
    podRange: 10.208.0.0/14
    # The size of each host's part of that range.
    podBlockPrefix: 24
    # The UDP port of the VXLAN overlay between hosts.
    overlayPort: 8473
    # The overlay's identifier, which no two pools may share. 0 derives it from podRange.
    overlayVni: 0
    # What VMs may reach although it is on a host or in a blocked range, such as 192.0.2.1:53/udp.
    allowedEndpoints: []
    # The name servers of pods with dnsPolicy ClusterFirst. Empty means the Service kube-system/kube-dns.
    clusterDns: []
    # The cluster's DNS domain.
    clusterDomain: cluster.local

    # spread or pack.
    placement: spread
    # How long a pod waits before one host keeps its room for it. 0s means never.
    keepRoomAfter: 30s
    # How many live moves a host takes part in at a time.
    movesPerHost: 2
    # How many the whole pool runs at a time.
    movesPerPool: 16
    # What becomes of a VM or a snapshot that nothing in Kubernetes claims: alert, destroy or keep.
    orphanPolicy: alert
    # Only reports, in events, what autoscaling and rebalancing would do.
    observeOnly: false
    # How long a drain waits before it evicts the pods that it cannot move. 0s means for ever.
    drainGiveUpAfter: 0s
    # The size of a container that has neither limits nor requests. Empty means the program's default.
    defaultCpu: ""
    # As above.
    defaultMemory: ""
    # The disk of a pod that has no ephemeral-storage limit.
    defaultDisk: ""

    # Lets hosts get images and templates from each other.
    shareBetweenHosts: true
    # How many hosts hold each snapshot and each hibernated pod.
    snapshotCopies: 2
    # How long a host may be silent before its copies are made again elsewhere.
    snapshotReplaceAfter: 30s
    # How many new copies, repairs and pushes, each, one host is given at a time.
    snapshotTransfers: 4
    # How often an attached persistent volume is copied to another host. 0s means never.
    volumeCopyInterval: 15m
    # The most bytes of snapshots and hibernated pods in one namespace, such as 50Gi. Empty means no limit.
    snapshotNamespaceQuota: ""
    # Where snapshots are also pushed, such as registry.example.com/team/snapshots.
    snapshotRegistry: ""
    # A kubernetes.io/dockerconfigjson Secret in the release's namespace, with that registry's credentials.
    snapshotRegistrySecret: ""
    # Reaches that registry without TLS, which exposes its credentials.
    snapshotRegistryPlainHttp: false
    # A Secret whose entry "key" encrypts snapshots in the registry. Empty means vmpool-<pool>-snapshot-key,
    # which the pool makes.
    snapshotKeySecret: ""

    # An object with a scale subresource whose replicas are hosts, as RESOURCE.GROUP/NAMESPACE/NAME,
    # such as machinedeployments.cluster.x-k8s.io/default/vm-hosts. Empty means no autoscaling.
    autoscaleTarget: ""
    # Its least replicas.
    autoscaleMinHosts: 1
    # Its most replicas. Required with a target.
    autoscaleMaxHosts: 0
    # The percentage of the pool to keep free.
    autoscaleHeadroom: 10
    # How long a host must be needless before it is drained and removed.
    autoscaleHold: 10m
    # How long a machine may take to join, and a host to be drained or to go.
    autoscaleJoinTimeout: 15m
    # How the drained host is made the one that goes: auto, machine, ordinal, annotation or never.
    autoscaleRemoval: auto
    # A label selector of the target's hosts, where the removal is annotation or never. Empty means all.
    autoscaleHostSelector: ""

    # The Node's spec.providerID, for clusters that delete nodes without one.
    providerId: ""
    # More labels for the Node.
    nodeLabels: {}
    # More annotations for the Node.
    nodeAnnotations: {}
    # The Node's kubernetes.io/arch. Empty means the controller's own.
    nodeArchitecture: ""

    # Asks the cluster for the kubelet API's certificate, for API servers that verify it.
    servingCsr: false
    # Lets the controllers approve their own requests, and gives them the right to.
    approveServingCsr: false
    # How long a host's certificate lasts. Hosts renew it long before.
    hostCertificateLifetime: 168h
    # How often the join token is replaced. 0s means never.
    joinTokenLifetime: 0s

    # How long a dead leader holds up the pool.
    leaseDuration: 5s
    # How long a host that is cut off runs its VMs before it pauses them. Its pods are replaced about
    # 14 s after that. Whole seconds, 8 or more.
    hostLeaseDuration: 20s
    # A PriorityClass for the pods that reserve each host's offer. Empty means the chart's own, which
    # no ordinary pod can preempt and which preempts none.
    guardPriorityClass: ""
    # debug, info, warn or error.
    logLevel: info
    # text or json.
    logFormat: text
    # An OTLP/gRPC collector for traces of pods' starts, as http://HOST:PORT or https://HOST:PORT.
    # Empty means no tracing. Give hostd one too.
    traceEndpoint: ""
    # The share of starts that is traced, from 0 to 1. Hosts follow the leader's choice.
    traceSampleRatio: 1
    # Serves /debug/pprof/ without authentication, so keep it on loopback, such as 127.0.0.1:6060.
    pprofAddress: ""

    # Logs and exec, from the API server.
    kubeletPort: 10250
    # Joining and renewal, from hosts.
    enrolmentPort: 7444
    # Routes, from gateways.
    gatewayPort: 7445
    # Gossip with hosts, over TCP and UDP.
    gossipPort: 7947
    # Admission, from the API server.
    webhookPort: 9443
    # /metrics, /healthz and /readyz.
    metricsPort: 9810

  # Memory grows with the pool's pods, so there is no limit.
  resources:
    requests: {cpu: 100m, memory: 128Mi}
  # As in a pod's spec.
  nodeSelector: {}
  # As in a pod's spec.
  tolerations: []
  # As in a pod's spec. A requirement that keeps the controllers off every pool is added to it.
  affinity: {}
  # Empty means replicas prefer different nodes.
  topologySpreadConstraints: []
  # As in a pod's spec.
  priorityClassName: ""
  # More labels for the pods.
  podLabels: {}
  # Annotations for the pods.
  podAnnotations: {}
  # Arguments that follow, and so override, the settings.
  extraArgs: []
  # More entries for the container's env.
  extraEnv: []

hostd:
  # Runs hostd on the nodes labelled vmpool.io/host-of=<pool>. A pool of only bare hosts does not need it.
  enabled: true
  # More CAs, in PEM, to trust when pulling pods' images.
  registryCA: ""
  # The node's file with the name servers of pods with dnsPolicy Default. With systemd-resolved,
  # use /run/systemd/resolve/resolv.conf.
  nodeResolvConf: /etc/resolv.conf
  # How many hostd pods a rollout replaces at a time. Their VMs keep running.
  maxUnavailable: 1

  # The flags of `hostd`, in camel case. An empty value leaves the flag out.
  settings:
    # Lets a host without working KVM run VMs. Emulation is slow, and is no security boundary.
    allowEmulation: false
    # Boots every VM instead of cloning a template.
    coldBoot: false
    # The most VMs of one size that a host keeps ready for new pods, in memory that no pod has claimed.
    warmVms: 24
    # The QEMU CPU model that guests see. A snapshot runs only where it is the same, so on mixed
    # hardware name one that every host can give. Empty means hostd's default.
    cpuModel: ""
    # Labels of every host, for the vmpool.io/host-selector annotation.
    labels: {}

    # The CPU for VMs. Empty means the node's, less reserveCpu. A guard pod requests this and the
    # memory from the node's kubelet, so both must fit beside the node's other pods.
    cpu: ""
    # The memory for VMs. Empty means the node's, less reserveMemory.
    memory: ""
    # The disk for VMs. Empty means the size of stateDir's file system, less reserveDisk.
    disk: ""
    # The most VMs on one host.
    maxPods: 250
    # Must cover the kubelet's own reservations and the requests of the node's other pods.
    reserveCpu: 1
    # As above.
    reserveMemory: 2Gi
    # For the node itself, and for images and logs.
    reserveDisk: 10Gi
    # Multiplies the CPU that is offered, but not what is reserved from the kubelet.
    cpuOvercommit: 1
    # As above, for memory.
    memoryOvercommit: 1
    # As above, for disk.
    diskOvercommit: 1

    # The cgroup under which each VM gets its own.
    cgroupParent: /vmpool
    # Caps each VM's disk throughput, such as 100Mi.
    vmDiskBytesPerSecond: ""
    # Caps each VM's disk operations a second. 0 means no cap.
    vmDiskIops: 0
    # Caps each VM's bandwidth in each direction, such as 100M.
    vmNetworkBitsPerSecond: ""
    # Caps the connections that each VM has opened. Keep it well under the node's nf_conntrack_max. 0 means no cap.
    vmMaxConnections: 50000
    # Ranges that VMs may not reach. They replace hostd's own list.
    blockedRanges: []

    # Mirrors as REGISTRY=URL, tried in order before their registry.
    registryMirror: []
    # Registries that may use plain HTTP or an unverified certificate.
    insecureRegistry: []
    # The hosts that a full VM's disk may be downloaded from, such as cloud.debian.org. Empty means any.
    diskUrlHost: []
    # The largest size of an image once inflated. Empty means hostd's default.
    imageMaxSize: ""
    # The size of the cache above which unused images are removed.
    imageCacheSize: ""
    # How long a registry may send nothing. Empty means hostd's default.
    imageStallTimeout: ""
    # How long an unused image is kept at least. Empty means hostd's default.
    imageMinAge: ""
    # The disk use at which unused images are removed.
    imageGcHighPercent: 85
    # The disk use at which that stops.
    imageGcLowPercent: 80

    # How many pods a host saves at a time.
    snapshotMaxSaves: 2
    # How many snapshots it fetches at a time.
    snapshotMaxFetches: 4
    # A save or a copy that would leave less of the disk free fails.
    snapshotMinFree: 512Mi
    # How often all stored snapshots are read and checked.
    snapshotScrubInterval: 24h
    # The longest that unneeded chunks stay, such as those that were fetched for a wake or a fork.
    snapshotCollectInterval: 10m

    # The node's directory for keys, images and VMs' disks. Empty means /var/lib/vmpool/<pool>.
    # Change it only while no node is a host.
    stateDir: ""
    # Containers' logs. Not /var/log/pods, where the node's kubelet deletes those of pods it does not know.
    logDir: /var/log/vmpool/pods
    # Links to the logs, where log shippers look.
    logLinkDir: /var/log/containers
    # The size at which a container's log is rotated.
    logMaxSize: 10Mi
    # The files kept of each log.
    logMaxFiles: 5
    # The size of all of a pod's logs, above which the oldest files of the largest are deleted.
    logMaxPodSize: 512Mi
    # The bytes of logs read from one pod each second.
    logRate: 4Mi
    # hostd's own logging: debug, info, warn or error.
    logLevel: info
    # An OTLP/gRPC collector for the hosts' part of the traces. Empty means no tracing.
    traceEndpoint: ""
    # The share of starts that is traced while the controllers have no traceEndpoint.
    traceSampleRatio: 1
    # Serves /debug/pprof/ on the node, without authentication. Keep it on loopback, such as 127.0.0.1:6061.
    pprofAddress: ""

    # Where to join, as HOST:PORT. Empty means the controllers' Service, by the cluster's DNS.
    controllers: []
    # The controllers' calls. This and the next three ports are the node's own.
    apiPort: 7443
    # The keeper, which holds the host's lease. Controllers and other hosts call it.
    keeperPort: 7446
    # Gossip, over TCP and UDP.
    gossipPort: 7947
    # /metrics, /healthz and /readyz.
    metricsPort: 9811

  # For hostd alone: VMs and the keeper run outside its pod.
  resources:
    requests: {cpu: 100m, memory: 128Mi}
  # A node is a host only by its label, so by default no taint keeps hostd away.
  tolerations:
    - operator: Exists
  # Keeps hostd from being evicted from under its VMs.
  priorityClassName: system-node-critical
  # More labels for the pods.
  podLabels: {}
  # Annotations for the pods.
  podAnnotations: {}
  # Arguments that follow, and so override, the settings.
  extraArgs: []
  # More entries for the container's env, such as HTTPS_PROXY.
  extraEnv: []

gateway:
  # Routes the pool's range on the nodes that are not its hosts. Without it, nothing there reaches a VM.
  enabled: true
  # The nodes' port for /metrics, /healthz and /readyz, which no two pools may share. 0 serves none.
  metricsPort: 0
  # As in a container's spec.
  resources:
    requests: {cpu: 10m, memory: 32Mi}
  # As in a pod's spec.
  nodeSelector:
    kubernetes.io/os: linux
  # Every node has pods that may call a VM, so by default no taint keeps the gateway away.
  tolerations:
    - operator: Exists
  # As in a pod's spec.
  priorityClassName: system-node-critical
  # More labels for the pods.
  podLabels: {}
  # Annotations for the pods.
  podAnnotations: {}

# The Service vmpool-<pool>-join, by which machines outside the cluster join.
joinService:
  # NodePort or LoadBalancer. Empty means no Service.
  type: ""
  # The load balancer's port.
  port: 7444
  # The nodes' port. 0 lets the cluster choose.
  nodePort: 0
  # The ranges that the load balancer admits.
  loadBalancerSourceRanges: []
  # Such as those that make a load balancer internal.
  annotations: {}

storageClass:
  # Makes the StorageClass vmpool-<pool>, whose claims are disks on the pool's hosts.
  create: true
  # Makes it the cluster's default. Only pods of this pool can use its claims.
  isDefault: false
  # Delete or Retain. To change it, first delete the StorageClass; existing volumes keep theirs.
  reclaimPolicy: Delete

webhook:
  # How long the API server waits before it refuses a pod of a labelled namespace.
  timeoutSeconds: 10

# Scraping of the controllers and of hostd by the Prometheus operator.
serviceMonitor:
  # Needs the operator's custom resources.
  enabled: false
  # How often to scrape.
  interval: 30s
  # The labels by which Prometheus selects its monitors.
  labels: {}

# Alert rules for the Prometheus operator.
prometheusRule:
  # Needs the operator's custom resources.
  enabled: false
  # The labels by which Prometheus selects its rules.
  labels: {}
  # More labels for every alert, such as those that route it.
  alertLabels: {}
  # The names of alerts to leave out.
  disabled: []

# A Grafana dashboard, in a ConfigMap.
dashboard:
  # It shows every pool, so one release's is enough.
  enabled: false
  # The labels by which Grafana's sidecar finds it.
  labels:
    grafana_dashboard: "1"
  # Such as the one that names its folder.
  annotations: {}

# The ClusterRoles vmpool-<pool>-viewer and vmpool-<pool>-operator, for people who use `kubectl vmpool`.
userRoles:
  # They are bound to nobody.
  enabled: true

uninstall:
  # How long pods get to stop before their VMs are ended. Raise Helm's --timeout with it.
  podGrace: 30s
