// Package resolver supplies the objects that pods refer to, and says when a pod must be described
// again. It watches only the ConfigMaps and Secrets that the pods given to it use.
package resolver

import (
	"context"
	"log/slog"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/kubelet/translate"
)

const (
	// resolveTimeout bounds one Resolve. What has not arrived by then counts as unreadable.
	resolveTimeout  = 10 * time.Second
	warningInterval = time.Minute
)

// Config is what a Resolver needs.
type Config struct {
	Client  kubernetes.Interface
	Cluster translate.Cluster
	// OnChange is told of a pod whose description may have changed. It must not block.
	OnChange func(types.UID)
	Logger   *slog.Logger
}

// Resolver describes pods. Calls for different pods may run at the same time.
type Resolver struct {
	config   Config
	ctx      context.Context
	services *serviceWatch

	mu      sync.Mutex
	pods    map[types.UID]*podState
	objects map[objectKey]*objectWatch
}

// podState is what the last Resolve of a pod depended on.
type podState struct {
	// These are guarded by the Resolver's mutex.
	namespace string
	links     bool
	objects   map[objectKey]bool
	timer     *time.Timer

	// resolving is held for a whole Resolve, and guards the rest.
	resolving sync.Mutex
	tokens    map[tokenKey]*token
	warned    map[string]time.Time
}

// Start returns a Resolver whose watches run until ctx ends.
func Start(ctx context.Context, config Config) *Resolver {
	if config.Logger == nil {
		config.Logger = slog.Default()
	}
	r := &Resolver{config: config, ctx: ctx, pods: map[types.UID]*podState{}, objects: map[objectKey]*objectWatch{}}
	r.services = watchServices(ctx, config, r.servicesChanged)
	context.AfterFunc(ctx, r.forgetAll)
	return r
}

// Resolve describes a pod and follows its sources until Forget. A warning that persists is
// returned once a minute at most.
func (r *Resolver) Resolve(ctx context.Context, pod *corev1.Pod, placement translate.Placement) translate.Result {
	ctx, cancel := context.WithTimeout(ctx, resolveTimeout)
	defer cancel()
	state := r.track(pod)
	state.resolving.Lock()
	defer state.resolving.Unlock()

	sources := &podSources{resolver: r, ctx: ctx, pod: pod, state: state, used: map[objectKey]bool{}}
	result := translate.Pod(pod, placement, r.config.Cluster, sources)
	now := time.Now()
	result.Warnings = state.dueWarnings(result.Warnings, now)
	if result.Held {
		// Events expire, so a held pod repeats its reason.
		sources.revisitAt(now.Add(warningInterval))
	}
	r.settle(pod.UID, state, sources.used, sources.revisit)
	return result
}

// Forget stops following a pod's sources.
func (r *Resolver) Forget(uid types.UID) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.forget(uid)
}

func (r *Resolver) forgetAll() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for uid := range r.pods {
		r.forget(uid)
	}
}

func (r *Resolver) forget(uid types.UID) {
	if state := r.pods[uid]; state != nil {
		r.releaseUnused(uid, state, nil)
		state.stopTimer()
		delete(r.pods, uid)
	}
}

func (r *Resolver) track(pod *corev1.Pod) *podState {
	r.mu.Lock()
	defer r.mu.Unlock()
	state := r.pods[pod.UID]
	if state == nil {
		state = &podState{namespace: pod.Namespace, objects: map[objectKey]bool{}, tokens: map[tokenKey]*token{}}
		r.pods[pod.UID] = state
	}
	return state
}

// settle drops what the pod no longer uses and sets the time of its next visit.
func (r *Resolver) settle(uid types.UID, state *podState, used map[objectKey]bool, revisit time.Time) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.pods[uid] != state {
		return
	}
	r.releaseUnused(uid, state, used)
	state.stopTimer()
	if !revisit.IsZero() && r.ctx.Err() == nil {
		state.timer = time.AfterFunc(time.Until(revisit), func() { r.config.OnChange(uid) })
	}
}

func (s *podState) stopTimer() {
	if s.timer != nil {
		s.timer.Stop()
		s.timer = nil
	}
}

// dueWarnings drops those that were returned within the last interval.
func (s *podState) dueWarnings(warnings []*podv1.Event, now time.Time) []*podv1.Event {
	var due []*podv1.Event
	warned := map[string]time.Time{}
	for _, warning := range warnings {
		key := warning.GetReason() + ": " + warning.GetMessage()
		last, seen := s.warned[key]
		if !seen || now.Sub(last) >= warningInterval {
			due, last = append(due, warning), now
		}
		warned[key] = last
	}
	s.warned = warned
	return due
}

// podSources serves one Resolve, and notes what it was asked for.
type podSources struct {
	resolver *Resolver
	ctx      context.Context
	pod      *corev1.Pod
	state    *podState
	used     map[objectKey]bool
	revisit  time.Time
}

func (s *podSources) revisitAt(when time.Time) {
	if s.revisit.IsZero() || when.Before(s.revisit) {
		s.revisit = when
	}
}
