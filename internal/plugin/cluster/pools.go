package cluster

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/leaderelection/resourcelock"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/internal/ctxtime"
	"github.com/vmpool/vmpool/internal/pool/fit"
	"github.com/vmpool/vmpool/kubelet/podspec"
)

// Pool is what a pool's Node says of it.
type Pool struct {
	Name string
	Node *corev1.Node
}

// Namespace returns where the pool's Lease and Secrets are.
func (p Pool) Namespace() (string, error) {
	if namespace := p.Node.Annotations[api.AnnotationNamespace]; namespace != "" {
		return namespace, nil
	}
	return "", fmt.Errorf("node %s lacks the annotation %s, which its leader writes", p.Node.Name, api.AnnotationNamespace)
}

// Sizing returns the pool's defaults, or the program's if its Node gives none.
func (p Pool) Sizing() podspec.Sizing {
	if sizing, err := fit.ParseSizing(p.Node.Annotations[api.AnnotationDefaultSize]); err == nil {
		return sizing
	}
	return podspec.DefaultSizing()
}

// Pools returns the named pool, or with no name all. It fails if that leaves none.
func (c *Client) Pools(ctx context.Context, name string) ([]Pool, error) {
	nodes, err := c.Kube.CoreV1().Nodes().List(ctx, metav1.ListOptions{LabelSelector: api.LabelPool})
	if err != nil {
		return nil, fmt.Errorf("find the pools: %w", err)
	}
	var all []Pool
	for i, node := range nodes.Items {
		pool := Pool{Name: node.Labels[api.LabelPool], Node: &nodes.Items[i]}
		if node.Name != api.NodeName(pool.Name) {
			continue
		}
		if pool.Name == name {
			return []Pool{pool}, nil
		}
		all = append(all, pool)
	}
	switch {
	case len(all) == 0:
		return nil, errors.New("the cluster has no pool: install the chart, or see why its controllers have made no node")
	case name != "":
		return nil, fmt.Errorf("there is no pool %q; the cluster has: %s", name, poolNames(all))
	}
	return all, nil
}

// Pool returns the named pool, or with no name the only one.
func (c *Client) Pool(ctx context.Context, name string) (Pool, error) {
	pools, err := c.Pools(ctx, name)
	if err != nil {
		return Pool{}, err
	}
	if len(pools) > 1 {
		return Pool{}, fmt.Errorf("name one of the cluster's pools with --pool: %s", poolNames(pools))
	}
	return pools[0], nil
}

func poolNames(pools []Pool) string {
	names := make([]string, len(pools))
	for i, pool := range pools {
		names[i] = pool.Name
	}
	return strings.Join(names, ", ")
}

// Leader returns the replica that leads a pool, or nothing.
func (c *Client) Leader(ctx context.Context, pool Pool) (string, error) {
	namespace, err := pool.Namespace()
	if err != nil {
		return "", err
	}
	read := func() (*resourcelock.LeaderElectionRecord, error) {
		lease, err := c.Kube.CoordinationV1().Leases(namespace).Get(ctx, pool.Node.Name, metav1.GetOptions{})
		if err != nil {
			lease = &coordinationv1.Lease{}
		}
		if apierrors.IsNotFound(err) {
			err = nil
		}
		return resourcelock.LeaseSpecToLeaderElectionRecord(&lease.Spec), err
	}
	record, err := read()
	if err != nil || record.HolderIdentity == "" {
		return "", err
	}
	// A renewal that looks old may only show that two clocks differ, so look for the next one.
	if duration := time.Duration(record.LeaseDurationSeconds) * time.Second; time.Since(record.RenewTime.Time).Abs() > duration {
		ctxtime.Sleep(ctx, duration/3)
		last := record.RenewTime
		if record, err = read(); err != nil || record.RenewTime.Equal(&last) {
			return "", err
		}
	}
	replica, _, _ := strings.Cut(record.HolderIdentity, "_")
	return replica, nil
}
