package act

import (
	"context"
	"fmt"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/plugin/cluster"
)

// Remove drains a host and takes it out of its pool. dead is the operator's word that the machine is off.
func (a Actor) Remove(ctx context.Context, host *v1alpha1.VMHost, force, dead bool) (Drained, error) {
	spec := object{"drain": true, "forceDrain": force}
	if dead {
		if cluster.Ready(host) {
			return Drained{}, fmt.Errorf("%s is Ready, so it is not dead: leave out --dead to move its pods", host.Name)
		}
		spec["dead"] = true
	}
	report, err := a.drain(ctx, host, spec)
	if err != nil {
		return report, err
	}
	a.say("%s", report.Message)

	dismissed, err := a.dismissNode(ctx, host)
	// The leader deletes a node's VMHost once hostd has stopped, since one that restarted would join again.
	if err == nil && !dismissed {
		err = a.VMHosts.Delete(ctx, host.Name, metav1.DeleteOptions{Preconditions: metav1.NewUIDPreconditions(string(host.UID))})
	}
	if err == nil || apierrors.IsNotFound(err) {
		err = a.await(ctx, func(ctx context.Context) (sighting, error) {
			now, err := a.VMHosts.Get(ctx, host.Name, metav1.GetOptions{})
			if apierrors.IsNotFound(err) {
				return sighting{done: true}, nil
			}
			return sighting{done: err == nil && now.UID != host.UID, note: "Waiting for hostd to leave the node"}, err
		})
	}
	if err != nil {
		return report, fmt.Errorf("%s is drained, but not removed: %w", host.Name, err)
	}
	report.Message = fmt.Sprintf("%s is removed from pool %s", host.Name, host.Spec.Pool)
	if host.Spec.Enrolment.NodeName == "" && !dead {
		report.Message += ". On the machine, run: systemctl disable --now vmpool-hostd && hostd cleanup"
	}
	return report, nil
}

// dismissNode takes the label off a host's node, if it has a node that the pool runs hostd on.
func (a Actor) dismissNode(ctx context.Context, host *v1alpha1.VMHost) (dismissed bool, _ error) {
	if host.Spec.Enrolment.NodeName == "" {
		return false, nil
	}
	nodes := a.Kube.CoreV1().Nodes()
	node, err := nodes.Get(ctx, host.Spec.Enrolment.NodeName, metav1.GetOptions{})
	switch {
	case apierrors.IsNotFound(err):
		return false, nil
	case err != nil:
		return false, err
	case node.Labels[api.LabelHostOf] != host.Spec.Pool:
		return node.Labels[api.LabelHostdOf] == host.Spec.Pool, nil
	}
	_, err = nodes.Patch(ctx, node.Name, types.MergePatchType, patchFor(node.UID, object{"labels": object{api.LabelHostOf: nil}}, nil), metav1.PatchOptions{})
	return true, err
}
