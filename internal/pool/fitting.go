package pool

import "github.com/vmpool/vmpool/internal/pool/fit"

func (r *replica) requester() fit.Requester {
	return fit.Requester{Sizing: r.Sizing, NodeLabels: r.node.Labels(), NamespaceLabels: r.network.NamespaceLabels}
}
