// Package election chooses a pool's leader on a Lease, and gives each term an epoch to fence with.
package election

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"time"

	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/leaderelection"

	"github.com/vmpool/vmpool/internal/ctxtime"
)

// minLeaseDuration is the shortest lease that leaves time to notice its loss before it runs out.
const minLeaseDuration = 4 * time.Second

// CheckLeaseDuration refuses a duration that a Lease cannot hold, or that is too short to be safe.
func CheckLeaseDuration(duration time.Duration) error {
	if duration < minLeaseDuration || duration%time.Second != 0 {
		return fmt.Errorf("the lease must last a whole number of seconds, at least %s, not %s", minLeaseDuration, duration)
	}
	return nil
}

// Config sets up one replica's part in the election.
type Config struct {
	// Client should be used for nothing else, so that no burst of other calls delays a renewal.
	Client    kubernetes.Interface
	Namespace string
	// Name is that of the Lease. The epoch is kept in the ConfigMap "<Name>-epoch".
	Name string
	// Replica starts the identity under which the Lease is held.
	Replica       string
	LeaseDuration time.Duration
	Logger        *slog.Logger
}

// Lead does the leader's work until ctx ends, and returns only when all of it has stopped. It may
// give up the term early by returning an error.
type Lead func(ctx context.Context, epoch uint64) error

// StaleEpoch is the error with which Lead says that a host has seen a higher epoch.
type StaleEpoch struct {
	Host    string
	Highest uint64
}

func (e *StaleEpoch) Error() string {
	return fmt.Sprintf("host %s has seen epoch %d", e.Host, e.Highest)
}

var errLeaseLost = errors.New("the lease was lost")

type candidate struct {
	Config
	retryPeriod time.Duration
	lease       *leaseWatch
	// floor is the highest epoch that a host has named.
	floor uint64
}

// Run campaigns, leads, and campaigns again, until ctx ends. It hands the lease over as it leaves.
func Run(ctx context.Context, config Config, lead Lead) error {
	if err := CheckLeaseDuration(config.LeaseDuration); err != nil {
		return err
	}
	lease, err := watchLease(ctx, config)
	if err != nil {
		return err
	}
	c := &candidate{Config: config, retryPeriod: config.LeaseDuration / 10, lease: lease}
	// Terms are told apart by their epochs. With one identity for all, a replica that could not even
	// release the lease need not wait for it to run out before it leads again.
	identity := c.Replica + "_" + strings.ToLower(rand.Text()[:8])
	for ctx.Err() == nil {
		led := false
		for !led && err == nil && ctx.Err() == nil {
			led, err = c.campaign(ctx, identity, lead)
		}
		if err != nil {
			return err
		}
		c.release(ctx, identity)
		// Let another replica go first: this one may be the reason that the term ended.
		ctxtime.Sleep(ctx, c.retryPeriod)
	}
	return nil
}

// campaign runs one elector. It returns without having led when the lease falls vacant or lapses,
// because a new elector tries at once while a running one waits for its next poll.
func (c *candidate) campaign(ctx context.Context, identity string, lead Lead) (led bool, err error) {
	term, endTerm := context.WithCancelCause(ctx)
	defer endTerm(nil)
	lock := newLock(c.Config, identity)
	won := make(chan context.Context, 1)
	elector, err := leaderelection.NewLeaderElector(leaderelection.LeaderElectionConfig{
		Lock:          promptLock{lock, c.lease},
		Name:          c.Name,
		LeaseDuration: c.LeaseDuration,
		RenewDeadline: c.LeaseDuration * 6 / 10,
		RetryPeriod:   c.retryPeriod,
		Callbacks: leaderelection.LeaderCallbacks{
			OnStartedLeading: func(held context.Context) { won <- held },
			OnStoppedLeading: func() {},
		},
	})
	if err != nil {
		return false, err
	}

	// The elector's first try covers all that has happened so far.
	select {
	case <-c.lease.changed:
	default:
	}
	lapse := c.lease.nextLapse()
	// The lease is renewed until the leader's work has stopped, even after ctx has ended.
	renewing, stopRenewing := context.WithCancel(context.WithoutCancel(ctx))
	var running sync.WaitGroup
	defer running.Wait()
	defer stopRenewing()
	running.Go(func() { elector.Run(renewing) })

	for {
		select {
		case <-ctx.Done():
			return false, nil
		case <-c.lease.changed:
			if holder, exists := c.lease.holder(); exists && holder == "" {
				return false, nil
			}
			lapse = c.lease.nextLapse()
		case <-lapse:
			return false, nil
		case held := <-won:
			running.Go(func() {
				c.awaitLoss(held, lock)
				endTerm(errLeaseLost)
			})
			c.serve(context.WithValue(term, lockKey{}, lock), identity, lead)
			return true, nil
		}
	}
}

// awaitLoss returns once the lease may be another's. The elector alone would notice late: after a
// freeze it first spends its whole renewal deadline on trying.
func (c *candidate) awaitLoss(held context.Context, lock *timedLock) {
	// Until the watch shows this term, it may still be showing the one before.
	seenOurs := false
	for {
		if holder, exists := c.lease.holder(); holder == lock.Identity() {
			seenOurs = true
		} else if exists && seenOurs {
			return
		}
		left := lock.left()
		if left <= 0 {
			return
		}
		select {
		case <-held.Done():
			return
		case <-c.lease.changed:
		case <-time.After(left):
		}
	}
}

func (c *candidate) serve(term context.Context, identity string, lead Lead) {
	epoch, err := c.nextEpoch(term, identity)
	if err != nil {
		c.Logger.Warn("Won the lease but got no epoch", "err", err)
		return
	}
	c.Logger.Info("Leading", "identity", identity, "epoch", epoch)
	err = lead(term, epoch)
	if stale, ok := errors.AsType[*StaleEpoch](err); ok {
		c.floor = max(c.floor, stale.Highest)
	}
	if term.Err() != nil {
		err = context.Cause(term)
	}
	c.Logger.Info("No longer leading", "epoch", epoch, "cause", err)
}
