package cluster

import (
	"context"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/scheduler"
)

// Hosts returns a pool's hosts by name, or with no pool all.
func (c *Client) Hosts(ctx context.Context, pool string) ([]v1alpha1.VMHost, error) {
	list, err := c.VMHosts.List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, fmt.Errorf("list the hosts: %w", err)
	}
	return slices.DeleteFunc(list.Items, func(host v1alpha1.VMHost) bool { return pool != "" && host.Spec.Pool != pool }), nil
}

// Host returns one host, which must be of the pool if that is named.
func (c *Client) Host(ctx context.Context, pool, name string) (*v1alpha1.VMHost, error) {
	host, err := c.VMHosts.Get(ctx, name, metav1.GetOptions{})
	switch {
	case apierrors.IsNotFound(err):
		return nil, fmt.Errorf("there is no host %q: `kubectl vmpool hosts` lists them", name)
	case err != nil:
		return nil, err
	case pool != "" && host.Spec.Pool != pool:
		return nil, fmt.Errorf("host %s is in pool %s, not %s", name, host.Spec.Pool, pool)
	}
	return host, nil
}

// HostCondition returns a condition, which is empty if the host lacks it.
func HostCondition(host *v1alpha1.VMHost, kind string) metav1.Condition {
	if condition := meta.FindStatusCondition(host.Status.Conditions, kind); condition != nil {
		return *condition
	}
	return metav1.Condition{}
}

// Ready reports whether the host can start VMs.
func Ready(host *v1alpha1.VMHost) bool {
	return meta.IsStatusConditionTrue(host.Status.Conditions, v1alpha1.HostReady)
}

// Closed reports whether the leader keeps new pods off the host. Only the summary has that for every
// cause, a cordon of the host's node among them.
func Closed(host *v1alpha1.VMHost) bool { return strings.Contains(host.Status.Summary.State, ",") }

// Draining reports whether the leader is emptying the host, or has.
func Draining(host *v1alpha1.VMHost) bool {
	return strings.Contains(host.Status.Summary.State, ",Drain")
}

// Amounts reads a host's offer or use.
func Amounts(list corev1.ResourceList) scheduler.Resources {
	return scheduler.Resources{
		MilliCPU: list.Cpu().MilliValue(), MemoryBytes: list.Memory().Value(), DiskBytes: list.StorageEphemeral().Value(), Pods: list.Pods().Value(),
	}
}
