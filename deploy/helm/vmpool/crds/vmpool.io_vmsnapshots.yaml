---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    controller-gen.kubebuilder.io/version: v0.23.0
  name: vmsnapshots.vmpool.io
spec:
  group: vmpool.io
  names:
    kind: VMSnapshot
    listKind: VMSnapshotList
    plural: vmsnapshots
    shortNames:
    - vmsnap
    singular: vmsnapshot
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.podName
      name: Pod
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .status.summary.size
      name: Size
      type: string
    - jsonPath: .status.summary.copies
      name: Copies
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.pool
      name: Pool
      priority: 1
      type: string
    - jsonPath: .status.expiresAt
      name: Expires
      priority: 1
      type: string
    - jsonPath: .status.artifact
      name: Artifact
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: |-
          VMSnapshot is a pod's memory, disk and logs at one moment. Pods of the same namespace start from
          it with the annotation vmpool.io/restore-from. It holds all of the pod's secrets.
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
            description: VMSnapshotSpec says what to save and how long to keep it.
              Only ttl and retainArtifact can change.
            properties:
              artifact:
                description: |-
                  Artifact imports a snapshot: it is the status.artifact of one that was taken in a namespace of
                  the same name, by a pool with the same key.
                maxLength: 512
                minLength: 1
                type: string
                x-kubernetes-validations:
                - message: 'artifact is immutable: make another VMSnapshot'
                  rule: self == oldSelf
              podName:
                description: PodName is the pod to save, in the same namespace.
                maxLength: 253
                pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                type: string
                x-kubernetes-validations:
                - message: 'podName is immutable: make another VMSnapshot'
                  rule: self == oldSelf
              podUID:
                description: PodUID, if set, keeps any other pod of that name from
                  being saved.
                maxLength: 128
                minLength: 1
                type: string
                x-kubernetes-validations:
                - message: 'podUID is immutable: make another VMSnapshot'
                  rule: self == oldSelf
              pool:
                description: Pool is the pool that imports the artifact.
                maxLength: 63
                pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                type: string
                x-kubernetes-validations:
                - message: 'pool is immutable: make another VMSnapshot'
                  rule: self == oldSelf
              retainArtifact:
                description: |-
                  RetainArtifact leaves the snapshot in the registry when the VMSnapshot is deleted. An imported
                  artifact is always left.
                type: boolean
              ttl:
                description: TTL, such as "90m" or "72h", is how long after its creation
                  the VMSnapshot is deleted.
                maxLength: 32
                type: string
                x-kubernetes-validations:
                - message: ttl is a positive duration in h, m and s, such as 90m or
                    72h
                  rule: self.matches('^([0-9]+([.][0-9]+)?[hms])+$') && duration(self)
                    > duration('0s')
            type: object
            x-kubernetes-validations:
            - message: set either podName, to save a pod, or artifact, to import a
                snapshot
              rule: has(self.podName) != has(self.artifact)
            - message: 'artifact and pool go together: a pod is saved by the pool
                that runs it'
              rule: has(self.artifact) == has(self.pool)
            - message: podUID needs podName
              rule: '!has(self.podUID) || has(self.podName)'
            - message: 'podName, podUID, artifact and pool are immutable: make another
                VMSnapshot'
              rule: has(self.podName) == has(oldSelf.podName) && has(self.podUID)
                == has(oldSelf.podUID)
          status:
            description: VMSnapshotStatus is the pool's only record of a snapshot.
            properties:
              artifact:
                description: Artifact is the snapshot's reference in the registry.
                type: string
              build:
                description: Build is the QEMU, kernel and agent that the pod ran
                  on, and that its forks run on.
                type: string
              conditions:
                description: Conditions are Ready and Pushed.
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
              copies:
                description: Copies is how many hosts that answer hold a whole copy.
                format: int32
                type: integer
              expiresAt:
                description: ExpiresAt is when the VMSnapshot will be deleted.
                format: date-time
                type: string
              host:
                description: Host is the host that was asked to capture the pod.
                type: string
              hosts:
                description: Hosts are those that Copies counts.
                items:
                  type: string
                type: array
                x-kubernetes-list-type: set
              id:
                description: ID is the snapshot's name on hosts, and its tag in the
                  registry. Each attempt has a new one.
                type: string
              manifest:
                description: Manifest is the digest of the snapshot. It is set once
                  enough hosts hold it, and never changes.
                type: string
              podName:
                description: PodName is the pod that is saved.
                type: string
              podUID:
                description: PodUID is that pod's UID.
                type: string
              pool:
                description: Pool is the pool that keeps the snapshot.
                type: string
              sizeBytes:
                description: SizeBytes is the compressed size of one copy, without
                  its images and template.
                format: int64
                type: integer
              summary:
                description: Summary repeats the above as text for `kubectl get`.
                properties:
                  copies:
                    description: Copies is whole over wanted, such as "2/2".
                    type: string
                  size:
                    description: Size is such as "3.4Mi".
                    type: string
                type: object
              takenAt:
                description: TakenAt is when the pod was saved.
                format: date-time
                type: string
              wantedCopies:
                description: WantedCopies is the pool's setting, or less if the pool
                  has too few hosts.
                format: int32
                type: integer
            type: object
        required:
        - spec
        type: object
    served: true
    storage: true
    subresources:
      status: {}
