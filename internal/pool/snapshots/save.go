package snapshots

import (
	"context"
	"errors"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vmpool/vmpool/api"
	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/pool/copies"
	"github.com/vmpool/vmpool/internal/pool/ledger"
	"github.com/vmpool/vmpool/internal/pool/placement"
	"github.com/vmpool/vmpool/kubelet/podspec"
)

const (
	// A snapshot that waits is looked at again after a tenth of its age, within these bounds.
	shortestPoll, longestPoll = time.Second, 30 * time.Second
	// Each capture pauses the pod, so a failed one is repeated ever more rarely.
	firstRetry, longestRetry = time.Second, 2 * time.Minute
	// watchLag is how long a finished capture may take to show in the host's reports.
	watchLag = 10 * time.Second
)

// errAnotherPool means that the pod runs in another pool, whose leader will save it.
var errAnotherPool = errors.New("the pod is another pool's")

// save takes the next step towards a manifest.
func (p *pass) save(ctx context.Context) error {
	// Nothing tells of a pod outside the pool, or of quota that has come free.
	p.lookAgain(min(max(time.Since(p.snapshot.CreationTimestamp.Time)/10, shortestPoll), longestPoll))
	s, err := p.look(ctx)
	if errors.Is(err, errAnotherPool) {
		return nil
	} else if err != nil {
		return err
	}
	if s.link == ledger.Awaited {
		p.lookAgain(settlePause)
		return nil
	}
	next, step := p.snapshot.DeepCopy(), decide(s)
	status := &next.Status
	status.PodName = next.Spec.PodName
	showCopies(status, s.copies)
	switch step.action {
	case wait:
	case begin:
		status.Pool, status.ID = p.Pool, copies.NewID()
		if s.pod != nil {
			status.PodUID, status.Host = s.pod.UID, s.placed.Host
		}
	case capture:
		p.capture(s)
	case adopt:
		p.Copies.Want(copies.Want{Name: nameOf(next), Manifest: s.sleep.Manifest})
	case abandon:
		// The size stays, so that a snapshot which is over quota is not taken again in vain.
		status.ID, status.Host, status.TakenAt = "", "", nil
		showCopies(status, copies.Status{})
	case commit:
		status.Manifest = s.copies.Manifest
		showSaved(next, s.copies, p.Copies.Registry != nil)
	}
	if step.action != commit {
		setCondition(next, v1alpha1.SnapshotReady, false, step.reason, step.message)
	}
	return p.write(ctx, next)
}

func (p *pass) look(ctx context.Context) (s *situation, err error) {
	snapshot, id := p.snapshot, p.snapshot.Status.ID
	s = &situation{snapshot: snapshot, now: time.Now()}
	if id == "" {
		s.quota = p.Copies.AdmitBytes(snapshot.Namespace, snapshot.Status.SizeBytes)
	} else {
		// Before the copies, so that nothing can slip from the one to the other unseen.
		host := p.Ledger.Host(snapshot.Status.Host)
		s.pending, s.failure = p.pending()
		s.silent = host.Link == ledger.Unreachable && !host.Lease.Dead
		s.pending = s.pending || s.silent
		s.copies = p.Copies.Status(id)
	}
	if reference := snapshot.Spec.Artifact; reference != "" {
		if p.Copies.Registry == nil {
			s.refusal = errors.New("the pool has no snapshot registry")
		} else {
			_, s.refusal = p.Copies.Registry.Artifact(ctx, snapshot.Namespace, reference)
		}
		return s, nil
	}

	if s.pod, s.inPool = p.Pods.Pod(snapshot.Namespace, snapshot.Spec.PodName); !s.inPool {
		if snapshot.Status.Pool == "" {
			s.pod, err = p.podElsewhere(ctx)
		}
		return s, err
	}
	var placedErr, sleepErr error
	s.placed, placedErr = placement.Of(s.pod)
	s.sleep, sleepErr = placement.HibernationOf(s.pod)
	s.unreadable = errors.Join(placedErr, sleepErr)
	known := p.Ledger.Pod(s.pod.UID, s.placed.Host)
	if report := known.Reports[s.placed.Host]; report.GetGeneration() >= s.placed.Generation {
		s.report = report
	}
	s.link = known.Link
	return s, nil
}

// pending reports whether the attempt may turn up on a host that answers, without another order from here.
func (p *pass) pending() (pending bool, failure string) {
	status := p.snapshot.Status
	pending, failure = p.memo.capture.state()
	if pending || p.hostsAwaited() {
		return true, failure
	}
	held := p.Ledger.Snapshot(status.ID, p.Copies.Status(status.ID).Manifest)
	for _, report := range held.Copies {
		pending = pending || report.GetDamage() == ""
	}
	return pending || len(held.Twins) > 0, failure
}

// podElsewhere asks the API server for a pod that the cache of the pool's own does not have.
func (p *pass) podElsewhere(ctx context.Context) (*corev1.Pod, error) {
	pod, err := p.Kube.CoreV1().Pods(p.snapshot.Namespace).Get(ctx, p.snapshot.Spec.PodName, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	pool, named := strings.CutPrefix(pod.Spec.NodeName, api.NodeName(""))
	if !named {
		return pod, nil
	}
	// If it is this pool's, the cache is behind and will bring it.
	node, err := p.Kube.CoreV1().Nodes().Get(ctx, pod.Spec.NodeName, metav1.GetOptions{})
	switch {
	case pool == p.Pool || err == nil && node.Labels[api.LabelPool] == pool:
		return nil, errAnotherPool
	case err != nil && !apierrors.IsNotFound(err):
		return nil, err
	}
	return pod, nil
}

// capturing is the calls of CapturePod for one attempt. A nil one has made none.
type capturing struct {
	mu       sync.Mutex
	cancel   context.CancelFunc
	running  bool
	failures int
	failure  string
	// notBefore is when the next call is due.
	notBefore time.Time
}

func (c *capturing) state() (pending bool, failure string) {
	if c == nil {
		return false, ""
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.running || c.failure == "" && time.Now().Before(c.notBefore), c.failure
}

func (c *capturing) stop() {
	if c != nil && c.cancel != nil {
		c.cancel()
	}
}

// capture calls the host unless a call is open or has just ended. The host answers a repeated call,
// from a new leader too, with the outcome of the first.
func (p *pass) capture(s *situation) {
	if p.memo.capture == nil {
		p.memo.capture = &capturing{}
	}
	c := p.memo.capture
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.running {
		return
	}
	if wait := time.Until(c.notBefore); wait > 0 {
		p.lookAgain(wait)
		return
	}
	ctx, cancel := context.WithCancel(p.term)
	c.cancel, c.running = cancel, true
	key, request := keyOf(p.snapshot), &hostv1.CapturePodRequest{
		Uid: string(s.pod.UID), Generation: s.report.GetGeneration(),
		Save: &hostv1.Save{Name: nameOf(p.snapshot), SpecDigests: podspec.Digests(s.pod)},
	}
	p.captures.Go(func() {
		defer cancel()
		defer p.queue.Add(key)
		_, err := p.Orders.CapturePod(ctx, s.placed.Host, request)
		c.mu.Lock()
		defer c.mu.Unlock()
		c.running, c.failure, c.notBefore = false, "", time.Now().Add(watchLag)
		if err != nil {
			c.failure, c.notBefore = err.Error(), time.Now().Add(min(firstRetry<<min(c.failures, 10), longestRetry))
			c.failures++
		}
	})
}
