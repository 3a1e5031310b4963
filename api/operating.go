package api

// Annotations that a pool writes on its Node, for the programs that operate it.
const (
	// AnnotationNamespace is where the pool's Lease and Secrets are.
	AnnotationNamespace = "vmpool.io/namespace"
	// AnnotationDefaultSize gives what stands in for the resources that a container does not state.
	AnnotationDefaultSize = "vmpool.io/default-size"
)

// ConditionHostFits is false on a pod that no host can take, and has each host's reason. Other pods lack it.
const ConditionHostFits = "vmpool.io/HostFits"

// LabelForkOf names, on a pod that `kubectl vmpool fork` has made, the VMSnapshot that it started from.
const LabelForkOf = "vmpool.io/fork-of"
