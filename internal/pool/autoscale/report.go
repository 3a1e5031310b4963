package autoscale

import (
	"fmt"
	"log/slog"
	"maps"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/tools/record"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/api/v1alpha1"
)

const (
	reasonCalledOff = "ScaleInCalledOff"
	// reminderInterval repeats a lasting event well within the hour for which the API server keeps it.
	reminderInterval = 10 * time.Minute
)

// A reporter writes the autoscaler's events, mostly on the pool's Node, and its metrics.
type reporter struct {
	node     *corev1.ObjectReference
	recorder record.EventRecorder
	logger   *slog.Logger
	told     map[string]time.Time

	// Without labels, a vector shows nothing until it has been set.
	needed, replicas, unfit, overdue *prometheus.GaugeVec
	steps                            *prometheus.CounterVec
	failures                         prometheus.Counter
}

func newReporter(node *corev1.ObjectReference, recorder record.EventRecorder, logger *slog.Logger, registerer prometheus.Registerer) *reporter {
	with := promauto.With(registerer)
	gauge := func(name, help string) *prometheus.GaugeVec {
		return with.NewGaugeVec(prometheus.GaugeOpts{Name: "vmpool_autoscale_" + name, Help: help}, nil)
	}
	return &reporter{
		node: node, recorder: recorder, logger: logger, told: map[string]time.Time{},
		needed:   gauge("needed_hosts", "Hosts that the pool needs, within the bounds. With a target, only the target's count."),
		replicas: gauge("replicas", "The target's replicas, or without a target, the pool's hosts."),
		unfit:    gauge("unfit_pods", "Waiting pods that would not fit on a new host either."),
		overdue:  gauge("overdue_machines", "Machines that have not joined, or become ready, within the timeout."),
		steps: with.NewCounterVec(prometheus.CounterOpts{
			Name: "vmpool_autoscale_steps_total", Help: "What the autoscaler has done, by the reason of its event.",
		}, []string{"reason"}),
		failures: with.NewCounter(prometheus.CounterOpts{
			Name: "vmpool_autoscale_failures_total", Help: "Rounds in which the target or a host could not be read or changed.",
		}),
	}
}

func (r *reporter) measure(s *situation) {
	r.needed.WithLabelValues().Set(float64(s.needed))
	r.replicas.WithLabelValues().Set(float64(s.group.replicas))
	r.unfit.WithLabelValues().Set(float64(len(s.estimate.unfit)))
	r.overdue.WithLabelValues().Set(float64(len(s.overdue) + len(s.unready)))
}

// warn tells of what the autoscaler cannot put right.
func (r *reporter) warn(now time.Time, s *situation) {
	r.forgetOld(now)
	onNode := func(reason, format string, args ...any) {
		r.remind(now, r.node, "", corev1.EventTypeWarning, reason, fmt.Sprintf(format, args...))
	}
	for _, m := range s.overdue {
		onNode("JoinTimedOut", "Machine %s of %s has not joined the pool in %s", m.name, s.Target, s.JoinTimeout)
	}
	for _, host := range s.unready {
		onNode("JoinTimedOut", "Host %s of %s has joined, but has not become ready in %s. Its VMHost says why", host, s.Target, s.JoinTimeout)
	}
	for _, d := range s.removed {
		if d.age >= s.JoinTimeout {
			onNode("RemovalTimedOut", "Host %s is drained and %s was scaled in, but its machine is still there. Remove it, or to keep it, remove its VMHost's annotation %s",
				d.host, s.Target, api.AnnotationScaleIn)
		}
	}
	if s.estimate.short {
		onNode("MaxHostsReached", "The pool needs more hosts, but %s may have no more than %d", s.Target, s.Max)
	}
	for _, unfit := range s.estimate.unfit {
		r.remind(now, unfit.pod, string(unfit.pod.UID), corev1.EventTypeWarning, "NoHostWouldFit",
			fmt.Sprintf("No host is added for the pod, since a new one could not take it either: %s", unfit.why))
	}
}

func (r *reporter) forgetOld(now time.Time) {
	maps.DeleteFunc(r.told, func(_ string, at time.Time) bool { return now.Sub(at) >= reminderInterval })
}

// remind records an event unless it has done so lately.
func (r *reporter) remind(now time.Time, object runtime.Object, id, kind, reason, message string) bool {
	if _, told := r.told[id+message]; told {
		return false
	}
	r.told[id+message] = now
	r.recorder.Event(object, kind, reason, message)
	return true
}

func (r *reporter) wouldTake(now time.Time, next step) {
	if next.reason != "" {
		r.remind(now, r.node, "", corev1.EventTypeNormal, "WouldScale", "Not done, since the pool only observes: "+next.message)
	}
}

func (r *reporter) took(taken step, host *v1alpha1.VMHost) {
	if taken.reason == "" {
		return
	}
	r.steps.WithLabelValues(taken.reason).Inc()
	r.logger.Info(taken.message)
	r.recorder.Event(r.node, corev1.EventTypeNormal, taken.reason, taken.message)
	if host != nil && taken.action != forget {
		r.recorder.Event(host, corev1.EventTypeNormal, taken.reason, taken.message)
	}
}

func (r *reporter) failed(now time.Time, err error) {
	r.failures.Inc()
	r.forgetOld(now)
	if r.remind(now, r.node, "", corev1.EventTypeWarning, "ScalingFailed", fmt.Sprintf("Cannot %.500s", err)) {
		r.logger.Warn("Autoscaling has failed, and is tried again", "err", err)
	}
}
