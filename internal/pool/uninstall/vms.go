package uninstall

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/hostclient"
	"github.com/vmpool/vmpool/internal/pool/enrolment"
)

func (u *uninstaller) hosts(ctx context.Context) ([]v1alpha1.VMHost, error) {
	all, err := u.Hosts.List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, ignoreAbsent(err)
	}
	return slices.DeleteFunc(all.Items, func(host v1alpha1.VMHost) bool { return host.Spec.Pool != u.Pool }), nil
}

// endVMs orders the hosts as their last leader would, and so also reaches VMs that no pod claims.
func (u *uninstaller) endVMs(ctx context.Context) error {
	hosts, err := u.hosts(ctx)
	if err != nil || len(hosts) == 0 {
		return err
	}
	keys, err := enrolment.LoadKeys(ctx, u.Kube, u.Namespace, u.Pool)
	if err != nil {
		return err
	}
	// If the nodes cannot be listed, they are reported like bare hosts.
	charted, _ := u.chartedHosts(ctx)
	return each(hosts, func(host v1alpha1.VMHost) error {
		err := emptyHost(ctx, keys, host)
		if err == nil {
			return nil
		}
		if charted[host.Spec.Enrolment.NodeName] {
			u.Logger.Info("leaving a node's VMs to its cleanup pod", "host", host.Name, "reason", err)
			return nil
		}
		return fmt.Errorf("on %s, stop hostd and run `hostd cleanup`: %w", host.Name, err)
	})
}

func emptyHost(ctx context.Context, keys *enrolment.Keys, host v1alpha1.VMHost) error {
	enrolled := host.Spec.Enrolment
	address, err := netip.ParseAddr(enrolled.Address)
	if err != nil {
		return err
	}
	client, err := hostclient.Dial(netip.AddrPortFrom(address, uint16(enrolled.APIPort)), keys.HostTLS(host.Name, enrolled.KeyFingerprint))
	if err != nil {
		return err
	}
	defer client.Close()

	// The lowest epoch draws a refusal that names the highest.
	epoch := uint64(1)
	pods, err := inventory(ctx, client, epoch)
	if refusal := hostclient.RefusalOf(err); refusal.GetReason() == hostv1.Refusal_REASON_STALE_EPOCH {
		epoch = refusal.GetHighestEpoch() + 1
		pods, err = inventory(ctx, client, epoch)
	}
	if err != nil {
		return err
	}
	return each(pods, func(pod *hostv1.PodReport) error {
		_, err := client.RemovePod(ctx, &hostv1.RemovePodRequest{
			Order: &hostv1.Order{Epoch: epoch, Sequence: 1}, Uid: pod.GetUid(), Generation: pod.GetGeneration(),
		})
		return err
	})
}

func inventory(ctx context.Context, client *hostclient.Client, epoch uint64) ([]*hostv1.PodReport, error) {
	complete := errors.New("the inventory is complete")
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	var pods []*hostv1.PodReport
	err := client.Watch(ctx, epoch, func(page *hostv1.WatchResponse) {
		if ctx.Err() == nil {
			pods = append(pods, page.GetPods()...)
		}
		if page.GetInventoryComplete() {
			stop(complete)
		}
	})
	if errors.Is(err, complete) {
		return pods, nil
	}
	return nil, err
}
