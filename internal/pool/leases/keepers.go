package leases

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/durationpb"
	"k8s.io/apimachinery/pkg/util/wait"

	keeperv1 "github.com/vmpool/vmpool/api/keeper/v1"
	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/pool/election"
	"github.com/vmpool/vmpool/internal/pool/work"
)

const (
	retryPause = 250 * time.Millisecond
	// redialAfter is how long a session may be quiet. TCP alone would come back from a partition only
	// with its next retransmission, which can be later than the lease's end.
	redialAfter  = 5 * time.Second
	visitTimeout = 3 * time.Second
	// maxSerial is the highest that every reader of JSON keeps exact, less room to count on.
	maxSerial = 1 << 52
)

var errQuiet = fmt.Errorf("the keeper has not asked for %s", redialAfter)

// follow keeps a session with a host's keeper until ctx ends.
func (c *Controller) follow(ctx context.Context, name string, answer work.Signal) {
	wait.JitterUntilWithContext(ctx, func(ctx context.Context) {
		s := &session{Controller: c, answer: answer}
		err := s.run(ctx, name)
		if errors.Is(err, errQuiet) {
			c.Keepers.RedialKeeper(name)
		}
		if ctx.Err() == nil && s.heard {
			c.Logger.Info("Lost touch with a host's keeper", "host", name, "err", err)
		}
	}, retryPause, 0.5, true)
}

// session is one call of Renew.
type session struct {
	*Controller
	keeper Peer
	answer work.Signal
	heard  bool
	// pending is the last ask, until it is granted. The controller's lock guards it.
	pending *keeperv1.Ask
}

func (s *session) run(ctx context.Context, name string) error {
	client, fingerprint, err := s.Keepers.Keeper(name)
	if err != nil {
		return err
	}
	s.keeper = Peer{name, fingerprint}
	ctx, end := context.WithCancelCause(ctx)
	defer end(nil)
	stream, err := client.Renew(ctx, grpc.WaitForReady(true))
	if err != nil {
		return err
	}
	watchdog := time.AfterFunc(redialAfter, func() { end(errQuiet) })
	defer watchdog.Stop()
	var receiving sync.WaitGroup
	defer receiving.Wait()
	receiving.Go(func() {
		for ctx.Err() == nil {
			ask, err := stream.Recv()
			if err == nil {
				err = s.asked(ask)
			}
			if err != nil {
				end(err)
			}
			watchdog.Reset(redialAfter)
		}
	})
	for {
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-s.answer:
		}
		if grant := s.grant(ctx); grant != nil {
			_ = stream.Send(grant) // The cause of a failed send comes from Recv.
		}
	}
}

func (s *session) asked(ask *keeperv1.Ask) error {
	if ask.GetSerial() > maxSerial {
		return fmt.Errorf("the keeper names the impossible serial %d", ask.GetSerial())
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.heard, s.pending = true, ask
	if s.book.Asked(s.keeper, Ask{Serial: int64(ask.GetSerial()), Paused: ask.GetPaused(), Unreachable: ask.GetUnreachableWitnesses()}, time.Now()) {
		s.hosts[s.keeper.Name].steadyReason = ""
		s.queue.Add(s.keeper.Name)
	}
	s.answer.Raise()
	return nil
}

// grant returns nil unless an ask is waiting and may be granted.
func (s *session) grant(term context.Context) *keeperv1.Grant {
	s.mu.Lock()
	defer s.mu.Unlock()
	// However late the grant arrives, it counts from the ask, which came while this replica led.
	ask := s.pending
	if ask == nil || !election.Holds(term) {
		return nil
	}
	terms, granted := s.book.Grant(s.keeper, time.Now())
	if !granted {
		return nil
	}
	s.pending = nil
	s.metrics.renewals.Inc()
	grant := &keeperv1.Grant{Ask: ask.GetNumber(), Epoch: s.Epoch, Serial: uint64(terms.Serial)}
	if ask.GetSerial() != grant.Serial {
		grant.Terms = wireTerms(terms)
	}
	if ask.GetWantsDenials() {
		grant.Denials = wireDenials(s.book.Denials(s.keeper))
	}
	return grant
}

func wireDenials(serials map[string]int64) *keeperv1.DenyRequest {
	wire := &keeperv1.DenyRequest{Serials: map[string]uint64{}}
	for host, serial := range serials {
		wire.Serials[host] = uint64(serial)
	}
	return wire
}

func wireTerms(terms v1alpha1.LeaseTerms) *keeperv1.Terms {
	wire := &keeperv1.Terms{Serial: uint64(terms.Serial), Duration: durationpb.New(durationOf(terms))}
	for _, witness := range terms.Witnesses {
		wire.Witnesses = append(wire.Witnesses, &keeperv1.Witness{Name: witness.Name, Address: witness.Address, KeyFingerprint: witness.KeyFingerprint})
	}
	return wire
}

// visit runs an errand. What fails is wanted again in the next round.
func (c *Controller) visit(ctx context.Context, witness Peer, errand *Errand) {
	defer func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		delete(c.visiting, witness)
	}()
	client, fingerprint, err := c.Keepers.Keeper(witness.Name)
	if err != nil || fingerprint != witness.KeyFingerprint || !election.Holds(ctx) {
		return
	}
	if err := errors.Join(c.recall(ctx, client, witness, errand.Recall), c.deny(ctx, client, witness, errand.Deny)); err != nil {
		c.Logger.Debug("A witness did not answer", "witness", witness.Name, "err", err)
	}
}

func (c *Controller) recall(ctx context.Context, client keeperv1.KeeperClient, witness Peer, hosts []string) error {
	if len(hosts) == 0 {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, visitTimeout)
	defer cancel()
	askedAt := time.Now()
	reply, err := client.Recall(ctx, &keeperv1.RecallRequest{Hosts: hosts})
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, host := range hosts {
		if quiet := reply.GetQuiet()[host]; quiet != nil {
			c.book.Recalled(witness, host, quiet.AsDuration(), askedAt)
			c.queue.Add(host)
		}
	}
	return err
}

func (c *Controller) deny(ctx context.Context, client keeperv1.KeeperClient, witness Peer, serials map[string]int64) error {
	if len(serials) == 0 || !election.Holds(ctx) {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, visitTimeout)
	defer cancel()
	if _, err := client.Deny(ctx, wireDenials(serials)); err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for host, serial := range serials {
		c.book.Denied(witness, host, serial, time.Now())
	}
	return nil
}
