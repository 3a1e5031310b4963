package pods

import (
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/record"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/pool/ledger"
	"github.com/vmpool/vmpool/internal/pool/podcache"
)

// reminderInterval is under the hour for which the API server keeps an event.
const reminderInterval = 30 * time.Minute

// reminderDue reports whether to repeat a lasting complaint now, and comes back for the next.
func (r *Reconciler) reminderDue(uid types.UID, m *memo) bool {
	now := time.Now()
	due := !now.Before(m.remindAt)
	if due {
		m.remindAt = now.Add(reminderInterval)
	}
	r.queue.AddAfter(uid, m.remindAt.Sub(now))
	return due
}

type complaint struct {
	message string
	at      time.Time
}

// complain warns of something that lasts: when it is new, and again before the event expires.
func (p *pass) complain(reason, message string) {
	last := p.memo.complaints[reason]
	if last.message != message || p.now.Sub(last.at) >= reminderInterval {
		if p.memo.complaints == nil {
			p.memo.complaints = map[string]complaint{}
		}
		last = complaint{message, p.now}
		p.memo.complaints[reason] = last
		p.Recorder.Event(p.pod, corev1.EventTypeWarning, reason, message)
	}
	p.queue.AddAfter(p.pod.UID, last.at.Add(reminderInterval).Sub(p.now))
}

// RelayEvents returns the function that turns hosts' events into Kubernetes events. A host can speak
// only of the pods that it has.
func RelayEvents(pods *podcache.Cache, books *ledger.Ledger, recorder record.EventRecorder) func(host string, event *hostv1.PodEvent) {
	return func(host string, event *hostv1.PodEvent) {
		pod := pods.ByUID(types.UID(event.GetUid()))
		if pod == nil {
			return
		}
		if known := books.Pod(pod.UID, host); known.Claim.Host == host || !known.Claim.Placed() && known.Reports[host] != nil {
			recordEvent(recorder, pod, event.GetEvent())
		}
	}
}

func recordEvent(recorder record.EventRecorder, pod *corev1.Pod, event *podv1.Event) {
	kind := corev1.EventTypeNormal
	if event.GetWarning() {
		kind = corev1.EventTypeWarning
	}
	recorder.Event(&corev1.ObjectReference{
		APIVersion: "v1", Kind: "Pod", Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID,
		ResourceVersion: pod.ResourceVersion, FieldPath: fieldPath(pod, event.GetContainer()),
	}, kind, event.GetReason(), event.GetMessage())
}

// fieldPath names a container as the kubelet's events do.
func fieldPath(pod *corev1.Pod, container string) string {
	named := func(c corev1.Container) bool { return c.Name == container }
	switch {
	case slices.ContainsFunc(pod.Spec.Containers, named):
		return fmt.Sprintf("spec.containers{%s}", container)
	case slices.ContainsFunc(pod.Spec.InitContainers, named):
		return fmt.Sprintf("spec.initContainers{%s}", container)
	case slices.ContainsFunc(pod.Spec.EphemeralContainers, func(c corev1.EphemeralContainer) bool { return c.Name == container }):
		return fmt.Sprintf("spec.ephemeralContainers{%s}", container)
	}
	return ""
}
