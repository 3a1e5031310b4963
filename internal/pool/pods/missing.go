package pods

import (
	"context"
	"fmt"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vmpool/vmpool/api"
	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/internal/pool/ledger"
	"github.com/vmpool/vmpool/internal/pool/moves"
	"github.com/vmpool/vmpool/internal/tracing"
)

// OrphanPolicy says what becomes of a VM whose pod is missing but was not seen to be deleted, as
// after a restore of etcd.
type OrphanPolicy string

const (
	// AlertOnOrphans keeps the VM, and warns of it in events and the log.
	AlertOnOrphans OrphanPolicy = "alert"
	// DestroyOrphans removes the VM and its disk.
	DestroyOrphans OrphanPolicy = "destroy"
	// KeepOrphans keeps the VM and only counts it.
	KeepOrphans OrphanPolicy = "keep"
)

// ParseOrphanPolicy reads a policy's name.
func ParseOrphanPolicy(name string) (OrphanPolicy, error) {
	if policy := OrphanPolicy(name); policy == AlertOnOrphans || policy == DestroyOrphans || policy == KeepOrphans {
		return policy, nil
	}
	return "", fmt.Errorf("unknown orphan policy %q: use %q, %q or %q", name, AlertOnOrphans, DestroyOrphans, KeepOrphans)
}

// reconcileMissing deals with a UID for which the cache has no pod.
func (r *Reconciler) reconcileMissing(ctx context.Context, uid types.UID, m *memo) error {
	r.waitlist.remove(uid)
	r.resolver.Forget(uid)
	m.written = nil
	m.finishTrace(tracing.Withdrawn)
	r.Ledger.ReleaseMove(uid)
	r.Moves.Wanted(uid, "")
	r.Moves.Report(uid, moves.Status{})
	r.releaseSnapshot(m)
	r.Ledger.ForgetAddress(uid)
	r.countAsleep(uid, nil)
	r.unhosted.forget(uid)
	r.Ledger.Identify(uid, nil)
	r.watchSnapshot(uid, "", "")

	// A claim was made from a pod in the cache, so that pod has been deleted. An order to start it
	// may still be on its way, so the claim stays until the host has promised to refuse that, or
	// is given up: it then gets no lease before a new watch, which voids that order.
	claim := r.Ledger.Pod(uid, "").Claim
	if claim.Generation > 0 {
		switch host := r.Ledger.Host(claim.Host); {
		case host.Link == ledger.Known:
			if err := r.Orders.RemovePod(claim.Host, uid, claim.Generation); err != nil {
				return err
			}
		case !over(host.Link, host.Lease):
			return nil
		}
	}
	r.Ledger.Release(uid)

	kept := false
	reports := r.Ledger.Pod(uid, "").Reports
	for _, host := range slices.Sorted(maps.Keys(reports)) {
		keeps, err := r.judgeUnclaimed(ctx, host, reports[host], m)
		if err != nil {
			return err
		}
		kept = kept || keeps
	}
	if r.setOrphan(m, kept); !kept {
		r.dropMemo(uid)
	}
	return nil
}

// judgeUnclaimed removes what a host has of a missing pod, unless it is an orphan to be kept.
func (r *Reconciler) judgeUnclaimed(ctx context.Context, host string, report *hostv1.PodReport, m *memo) (kept bool, err error) {
	uid := types.UID(report.GetUid())
	remove := func() error { return r.Orders.RemovePod(host, uid, report.GetGeneration()) }
	if r.Pods.SawDeleted(uid) {
		return false, remove()
	}
	namesake, err := r.livePod(ctx, report)
	switch {
	case err != nil:
		return false, err
	case namesake != nil && namesake.UID == uid && namesake.Spec.NodeName == api.NodeName(r.Pool):
		// The cache is behind, and will bring the pod.
		return false, nil
	case knownDeleted(report, namesake) || r.Ledger.Host(host).Lease.GivenUp:
		return false, remove()
	}

	what := fmt.Sprintf("the VM of pod %s/%s (UID %s), which Kubernetes does not have", report.GetNamespace(), report.GetName(), uid)
	switch r.OrphanPolicy {
	case DestroyOrphans:
		if err := remove(); err != nil {
			return false, err
		}
		r.warnOfOrphan(ctx, host, "OrphanDestroyed", "Destroyed "+what)
		return false, nil
	case AlertOnOrphans:
		if r.reminderDue(uid, m) {
			r.warnOfOrphan(ctx, host, "OrphanFound", "The host keeps "+what+". The orphan policy \"destroy\" removes such VMs")
		}
	}
	return true, nil
}

// livePod asks the API server for the pod of the report's name. It returns nil if there is none.
func (r *Reconciler) livePod(ctx context.Context, report *hostv1.PodReport) (*corev1.Pod, error) {
	// A damaged record has no name.
	if report.GetNamespace() == "" || report.GetName() == "" {
		return nil, nil
	}
	pod, err := r.Client.CoreV1().Pods(report.GetNamespace()).Get(ctx, report.GetName(), metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return nil, nil
	}
	return pod, err
}

func (r *Reconciler) warnOfOrphan(ctx context.Context, host, reason, message string) {
	r.Logger.Warn(message, "host", host)
	if object, err := r.Hosts.Get(ctx, host, metav1.GetOptions{}); err == nil {
		r.Recorder.Event(object, corev1.EventTypeWarning, reason, message)
	}
}

func (r *Reconciler) setOrphan(m *memo, orphan bool) {
	switch {
	case orphan && !m.orphan:
		r.metrics.orphans.Inc()
	case m.orphan && !orphan:
		r.metrics.orphans.Dec()
	}
	m.orphan = orphan
}
