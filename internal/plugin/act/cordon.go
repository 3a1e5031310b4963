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
	"github.com/vmpool/vmpool/internal/plugin/output"
)

// Cordon keeps new pods off a host, and returns once the leader does.
func (a Actor) Cordon(ctx context.Context, host *v1alpha1.VMHost) (Outcome, error) {
	host, err := a.setSpec(ctx, host, object{"unschedulable": true})
	if err != nil {
		return Outcome{}, err
	}
	err = a.awaitHost(ctx, host, func(now *v1alpha1.VMHost) (sighting, error) {
		// It may still look closed for a cause that has just ended.
		seen := cluster.HostCondition(now, v1alpha1.HostReady).ObservedGeneration >= host.Generation
		return sighting{done: seen && cluster.Closed(now)}, nil
	})
	if err != nil {
		return Outcome{}, fmt.Errorf("the cordon of %s is recorded, but not confirmed: %w", host.Name, err)
	}
	return hostOutcome(host, "is cordoned"), nil
}

// Uncordon ends a cordon and a drain, and returns once the leader has opened the host.
func (a Actor) Uncordon(ctx context.Context, host *v1alpha1.VMHost) (Outcome, error) {
	host, err := a.setSpec(ctx, host, object{"unschedulable": nil, "drain": nil, "forceDrain": nil})
	if err != nil {
		return Outcome{}, err
	}
	if err := a.closedByOthers(ctx, host); err != nil {
		return Outcome{}, fmt.Errorf("%s stays closed: %w", host.Name, err)
	}
	err = a.awaitHost(ctx, host, func(now *v1alpha1.VMHost) (sighting, error) {
		host = now
		return sighting{done: !cluster.Closed(now)}, nil
	})
	if err != nil {
		return Outcome{}, fmt.Errorf("%s is not open yet: %w", host.Name, err)
	}
	if !cluster.Ready(host) {
		return hostOutcome(host, "is uncordoned, and takes pods once it is ready. "+cluster.HostCondition(host, v1alpha1.HostReady).Message), nil
	}
	return hostOutcome(host, "is uncordoned"), nil
}

// closedByOthers names what keeps pods off a host besides the fields that Uncordon clears.
func (a Actor) closedByOthers(ctx context.Context, host *v1alpha1.VMHost) error {
	switch {
	case host.Spec.Dead:
		return fmt.Errorf("it is declared dead. To let it return: %s", output.Command("kubectl", "patch", "vmhost", host.Name, "--type", "merge", "-p", `{"spec":{"dead":false}}`))
	case host.Annotations[api.AnnotationScaleIn] != "":
		return fmt.Errorf("the autoscaler is removing it, and has given it the annotation %s", api.AnnotationScaleIn)
	case host.Spec.Enrolment.NodeName == "":
		return nil
	}
	node, err := a.Kube.CoreV1().Nodes().Get(ctx, host.Spec.Enrolment.NodeName, metav1.GetOptions{})
	switch {
	case apierrors.IsNotFound(err):
		return nil
	case err != nil:
		return err
	case node.Spec.Unschedulable:
		return fmt.Errorf("its node is cordoned too. To open that: %s", output.Command("kubectl", "uncordon", node.Name))
	case node.Labels[api.LabelHostOf] != host.Spec.Pool:
		return fmt.Errorf("its node is leaving the pool. To keep it: %s", output.Command("kubectl", "label", "node", node.Name, api.LabelHostOf+"="+host.Spec.Pool))
	}
	return nil
}

func (a Actor) setSpec(ctx context.Context, host *v1alpha1.VMHost, spec object) (*v1alpha1.VMHost, error) {
	return a.VMHosts.Patch(ctx, host.Name, types.MergePatchType, patchFor(host.UID, nil, spec), metav1.PatchOptions{})
}

func (a Actor) awaitHost(ctx context.Context, host *v1alpha1.VMHost, look func(*v1alpha1.VMHost) (sighting, error)) error {
	return a.await(ctx, func(ctx context.Context) (sighting, error) {
		now, err := a.VMHosts.Get(ctx, host.Name, metav1.GetOptions{})
		if apierrors.IsNotFound(err) || err == nil && now.UID != host.UID {
			return sighting{}, fmt.Errorf("host %s was removed meanwhile", host.Name)
		} else if err != nil {
			return sighting{}, err
		}
		return look(now)
	})
}

func hostOutcome(host *v1alpha1.VMHost, what string) Outcome {
	return Outcome{Kind: "VMHost", Name: host.Name, Message: host.Name + " " + what}
}
