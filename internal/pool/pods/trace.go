package pods

import (
	"github.com/vmpool/vmpool/internal/pool/podcache"
	"github.com/vmpool/vmpool/internal/tracing"
)

// beginTrace traces a pod that is on its way to a VM: a new one, a fork, or one that wakes.
func (p *pass) beginTrace(next step) {
	if p.memo.trace == nil && (next == place || next == start) {
		p.memo.trace = p.Tracer.Begin("start pod").WithPod(p.pod.Namespace, p.pod.Name, string(p.pod.UID))
	}
}

// settleTrace ends the trace if the pod, as this pass has left it, is no longer starting.
func (p *pass) settleTrace() {
	switch {
	case p.memo.trace == nil:
	case p.deleted() || p.resting():
		p.memo.finishTrace(tracing.Withdrawn)
	case podcache.Ended(p.pod):
		p.memo.finishTrace(tracing.Ended)
	case isReady(&p.pod.Status):
		p.memo.finishTrace(tracing.Ready)
	}
}

func (m *memo) finishTrace(outcome tracing.Outcome) {
	m.trace.Finish(outcome)
	m.trace = nil
}

// interruptTraces is for the end of the term, when no worker is left.
func (r *Reconciler) interruptTraces() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, m := range r.memos {
		m.finishTrace(tracing.Interrupted)
	}
}
