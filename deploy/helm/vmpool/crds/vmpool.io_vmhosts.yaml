---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    controller-gen.kubebuilder.io/version: v0.23.0
  name: vmhosts.vmpool.io
spec:
  group: vmpool.io
  names:
    kind: VMHost
    listKind: VMHostList
    plural: vmhosts
    shortNames:
    - vmh
    singular: vmhost
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.pool
      name: Pool
      type: string
    - jsonPath: .status.summary.state
      name: Status
      type: string
    - jsonPath: .status.conditions[?(@.type=="Leased")].reason
      name: Lease
      type: string
    - jsonPath: .status.summary.pods
      name: Pods
      type: string
    - jsonPath: .status.summary.cpu
      name: CPU
      type: string
    - jsonPath: .status.summary.memory
      name: Memory
      type: string
    - jsonPath: .status.accelerator
      name: Accelerator
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .spec.enrolment.address
      name: Address
      priority: 1
      type: string
    - jsonPath: .status.podBlock
      name: Block
      priority: 1
      type: string
    - jsonPath: .status.snapshots
      name: Snapshots
      priority: 1
      type: integer
    - jsonPath: .status.guestKernel
      name: Guest-Kernel
      priority: 1
      type: string
    - jsonPath: .status.version
      name: Version
      priority: 1
      type: string
    - jsonPath: .status.outdatedPods
      name: Outdated
      priority: 1
      type: integer
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: |-
          VMHost is one machine of a pool. It is made when the host joins; deleting it removes the host
          from the pool and ends the use of its certificate.
        properties:
          apiVersion:
            description: |-
              APIVersion defines the versioned schema of this representation of an object.
              Servers should convert recognized schemas to the latest internal value, and
              may reject unrecognized values.
              More info: https://git.k8s.io/community/contributors/devel/sig-architecture/api-conventions.md#resources
            type: string
          kind:
            description: |-
              Kind is a string value representing the REST resource this object represents.
              Servers may infer this from the endpoint the client submits requests to.
              Cannot be updated.
              In CamelCase.
              More info: https://git.k8s.io/community/contributors/devel/sig-architecture/api-conventions.md#types-kinds
            type: string
          metadata:
            type: object
          spec:
            description: VMHostSpec is who a host is and what an operator wants of
              it.
            properties:
              dead:
                description: |-
                  Dead is the operator's word that the machine is off. Its pods are failed without waiting for
                  its lease, so a wrong word can run a pod beside its replacement.
                type: boolean
              drain:
                description: Drain also empties the host, by moving its pods while
                  they run.
                type: boolean
              enrolment:
                description: Enrolment is written by the controller when the host
                  joins or renews its certificate.
                properties:
                  address:
                    description: Address is the host's IP address.
                    type: string
                  apiPort:
                    description: APIPort is the TCP port of hostd's gRPC service.
                    format: int32
                    type: integer
                  gossipPort:
                    description: GossipPort is the TCP and UDP port on which the host
                      gossips.
                    format: int32
                    type: integer
                  keeperPort:
                    description: KeeperPort is the TCP port of the process that holds
                      the host's lease.
                    format: int32
                    type: integer
                  keyFingerprint:
                    description: KeyFingerprint is the SHA-256 of the only public
                      key that may act as this host.
                    type: string
                  nodeName:
                    description: NodeName is the Kubernetes node that the host is,
                      if it is one.
                    type: string
                required:
                - address
                - apiPort
                - gossipPort
                - keeperPort
                - keyFingerprint
                type: object
              forceDrain:
                description: |-
                  ForceDrain has a drain evict each pod that cannot be moved now, also one that has no
                  controller. Disruption budgets still hold. It starts no drain.
                type: boolean
              moves:
                additionalProperties:
                  description: MoveRequest asks for one pod to leave a host while
                    it runs.
                  properties:
                    generation:
                      description: |-
                        Generation is that of the pod's placement, as in its condition vmpool.io/Placed. The request
                        lapses with that placement, so it does nothing to a pod that has left and come back.
                      format: int64
                      minimum: 1
                      type: integer
                    to:
                      description: To is the only host that will do. Empty means any
                        that fits.
                      maxLength: 253
                      type: string
                  required:
                  - generation
                  type: object
                description: |-
                  Moves asks for single pods, by their UIDs, to be moved off the host. Whoever adds an entry
                  removes it, which calls the move off if it is not yet committed.
                maxProperties: 1000
                type: object
              pool:
                description: Pool is the pool that the host joined.
                type: string
                x-kubernetes-validations:
                - message: 'a host cannot change its pool: remove it, then join it
                    to the other'
                  rule: self == oldSelf
              unschedulable:
                description: Unschedulable stops new pods from being placed on the
                  host.
                type: boolean
            required:
            - enrolment
            - pool
            type: object
          status:
            description: VMHostStatus is what the leader knows of a host.
            properties:
              accelerator:
                description: Accelerator is "kvm", or "emulation", which is no security
                  boundary.
                type: string
              architecture:
                description: Architecture is the host's, as in kubernetes.io/arch.
                type: string
              build:
                description: Build is the QEMU, kernel and agent that new VMs run
                  on.
                type: string
              conditions:
                description: Conditions are Ready, Drained and Leased.
                items:
                  description: Condition contains details for one aspect of the current
                    state of this API Resource.
                  properties:
                    lastTransitionTime:
                      description: |-
                        lastTransitionTime is the last time the condition transitioned from one status to another.
                        This should be when the underlying condition changed.  If that is not known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: |-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      maxLength: 32768
                      type: string
                    observedGeneration:
                      description: |-
                        observedGeneration represents the .metadata.generation that the condition was set based upon.
                        For instance, if .metadata.generation is currently 12, but the .status.conditions[x].observedGeneration is 9, the condition is out of date
                        with respect to the current state of the instance.
                      format: int64
                      minimum: 0
                      type: integer
                    reason:
                      description: |-
                        reason contains a programmatic identifier indicating the reason for the condition's last transition.
                        Producers of specific condition types may define expected values and meanings for this field,
                        and whether the values are considered a guaranteed API.
                        The value should be a CamelCase string.
                        This field may not be empty.
                      maxLength: 1024
                      minLength: 1
                      pattern: ^[A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?$
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      enum:
                      - "True"
                      - "False"
                      - Unknown
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      maxLength: 316
                      pattern: ^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?(([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9])$
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              cpuModel:
                description: CPUModel is the processor that new VMs see.
                type: string
              drainingSince:
                description: DrainingSince is when the present drain began.
                format: date-time
                type: string
              guestKernel:
                description: GuestKernel is the kernel release that new VMs run.
                type: string
              labels:
                additionalProperties:
                  type: string
                description: Labels are those that hostd was started with.
                type: object
              lease:
                description: Lease is what the host runs its VMs under. Every leader
                  goes on from it.
                properties:
                  state:
                    description: LeaseState says how far the pool has gone in giving
                      a host up.
                    enum:
                    - Held
                    - Revoked
                    - Expired
                    type: string
                  terms:
                    description: |-
                      Terms are all that the host's keeper may be holding, the newest last. Once it confirms the
                      newest, the others are dropped.
                    items:
                      description: LeaseTerms are the conditions of a lease.
                      properties:
                        seconds:
                          description: |-
                            Seconds is how long one renewal lasts. Zero stands for whatever a keeper held before the pool
                            gave it terms, or for terms of which the pool has no record.
                          format: int32
                          type: integer
                        serial:
                          description: Serial names the terms, and rises with each
                            change.
                          format: int64
                          type: integer
                        witnesses:
                          description: |-
                            Witnesses are the hosts of which at least half renew the lease when the leader does not. With
                            none the host is not fenced, and its VMs run on whatever it can reach.
                          items:
                            description: LeaseWitness is a host as it was enrolled
                              when it became a witness.
                            properties:
                              address:
                                description: Address is the IP address and port of
                                  its keeper.
                                type: string
                              keyFingerprint:
                                type: string
                              name:
                                type: string
                            required:
                            - address
                            - keyFingerprint
                            - name
                            type: object
                          type: array
                          x-kubernetes-list-type: atomic
                      required:
                      - seconds
                      - serial
                      type: object
                    type: array
                    x-kubernetes-list-type: atomic
                required:
                - state
                - terms
                type: object
              offered:
                additionalProperties:
                  anyOf:
                  - type: integer
                  - type: string
                  pattern: ^(\+|-)?(([0-9]+(\.[0-9]*)?)|(\.[0-9]+))(([KMGTPE]i)|[numkMGTPE]|([eE](\+|-)?(([0-9]+(\.[0-9]*)?)|(\.[0-9]+))))?$
                  x-kubernetes-int-or-string: true
                description: Offered is what the host offers to VMs.
                type: object
              outdatedPods:
                description: OutdatedPods is how many of the host's pods run on another
                  build.
                format: int32
                type: integer
              pendingDrops:
                description: |-
                  PendingDrops are the IDs of snapshots that were deleted while the host did not answer. It
                  drops its copies of them when it returns.
                items:
                  type: string
                type: array
                x-kubernetes-list-type: atomic
              podBlock:
                description: PodBlock is the part of the pool's address range that
                  is routed to this host.
                type: string
              snapshots:
                description: Snapshots is how many snapshots the host holds a copy
                  of.
                format: int32
                type: integer
              summary:
                description: Summary repeats the above as text for `kubectl get`.
                properties:
                  cpu:
                    description: CPU is used over offered.
                    type: string
                  memory:
                    description: Memory is used over offered.
                    type: string
                  pods:
                    description: Pods is used over offered, such as "3/110".
                    type: string
                  state:
                    description: State is such as "Ready" or "Ready,Cordoned".
                    type: string
                type: object
              used:
                additionalProperties:
                  anyOf:
                  - type: integer
                  - type: string
                  pattern: ^(\+|-)?(([0-9]+(\.[0-9]*)?)|(\.[0-9]+))(([KMGTPE]i)|[numkMGTPE]|([eE](\+|-)?(([0-9]+(\.[0-9]*)?)|(\.[0-9]+))))?$
                  x-kubernetes-int-or-string: true
                description: Used is what its VMs take, overhead included.
                type: object
              version:
                description: Version is hostd's.
                type: string
            type: object
        required:
        - spec
        type: object
    served: true
    storage: true
    subresources:
      status: {}
