package pool

import (
	"context"
	"net/netip"

	"github.com/vmpool/vmpool/internal/pool/clusternet"
	"github.com/vmpool/vmpool/internal/pool/gateways"
	"github.com/vmpool/vmpool/kubelet/translate"
)

func (c *Config) networkSettings() clusternet.Settings {
	return clusternet.Settings{
		Pool: c.Pool, PodRange: c.PodRange.Prefix(), VNI: c.OverlayVNI, Gateways: c.Gateways, AllowedEndpoints: c.AllowedEndpoints,
	}
}

// followNetwork returns once the view of the cluster's network is complete. A clash with another
// pool is returned here, before this one has made its Node, or later ends the replica through fail.
func (r *replica) followNetwork(ctx context.Context, fail context.CancelCauseFunc) (err error) {
	if r.network, err = clusternet.New(r.clients.work, r.hosts, r.pods, r.networkSettings()); err != nil {
		return err
	}
	go func() { fail(r.network.Run(ctx)) }()
	select {
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-r.network.Ready():
	}
	r.gateways = gateways.NewServer(gateways.Config{
		Pool: r.Pool, Namespace: r.Namespace, Kube: r.clients.work, Authority: r.keys.Authority(),
		Node: r.network.Node, Registerer: r.registry,
	})
	return nil
}

func (r *replica) nodeAddresses(name string) []netip.Addr {
	if node, ok := r.network.Node(name); ok {
		return clusternet.NodeAddresses(node)
	}
	return nil
}

// cluster fills in the name servers where the operator gave none.
func (r *replica) cluster() translate.Cluster {
	cluster := r.Cluster
	if len(cluster.DNS) == 0 {
		cluster.DNS = r.network.UsualDNS()
	}
	return cluster
}
