apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: machinedeployments.cluster.x-k8s.io}
spec:
  group: cluster.x-k8s.io
  scope: Namespaced
  names: {kind: MachineDeployment, plural: machinedeployments, singular: machinedeployment}
  versions:
    - name: v1beta2
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [pool, replicas]
              properties:
                pool: {type: string}
                hostdArgs: {type: array, items: {type: string}}
                replicas: {type: integer, minimum: 0, maximum: 32}
            status:
              type: object
              properties:
                replicas: {type: integer}
                selector: {type: string}
      subresources:
        scale: {specReplicasPath: .spec.replicas, statusReplicasPath: .status.replicas, labelSelectorPath: .status.selector}
      additionalPrinterColumns:
        - {name: Pool, type: string, jsonPath: .spec.pool}
        - {name: Replicas, type: integer, jsonPath: .spec.replicas}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: machines.cluster.x-k8s.io}
spec:
  group: cluster.x-k8s.io
  scope: Namespaced
  names: {kind: Machine, plural: machines, singular: machine}
  versions:
    - name: v1beta2
      served: true
      storage: true
      schema:
        openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
      additionalPrinterColumns:
        - {name: Host, type: string, jsonPath: .spec.host}
