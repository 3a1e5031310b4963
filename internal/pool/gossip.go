package pool

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"strconv"
	"time"

	"github.com/vmpool/vmpool/membership"
)

const (
	seedsPerHost = 8
	leaveTimeout = time.Second
)

func (r *replica) gossipAddress() netip.AddrPort {
	return netip.AddrPortFrom(r.Address, r.Ports.Gossip)
}

func (r *replica) startGossip() (stop func(), err error) {
	r.gossip, err = membership.Start(membership.Config{
		Pool: r.Pool,
		// No host's name has a slash.
		Name:     fmt.Sprintf("controller/%s", r.gossipAddress()),
		Bind:     r.gossipAddress(),
		Key:      r.keys.GossipKey(),
		Seeds:    r.hostSeeds,
		OnChange: r.memberChanged,
		Logger:   r.Logger,
	}, membership.Record{Role: membership.RoleController})
	if err != nil {
		return nil, err
	}
	return func() {
		ctx, cancel := context.WithTimeout(context.Background(), leaveTimeout)
		defer cancel()
		if err := r.gossip.Leave(ctx); err != nil {
			r.Logger.Debug("Not every member has heard that this replica leaves", "err", err)
		}
		_ = r.gossip.Close()
	}, nil
}

// memberChanged takes gossip as a hint to look again. What counts is the host's own answer.
func (r *replica) memberChanged(name string) {
	client, err := r.fleet.Client(name)
	if err != nil {
		return
	}
	client.RetryNow()
	if keeper := r.hostKeeper.Load(); keeper != nil {
		keeper.Recheck(name)
	}
}

// hostSeeds is where the VMHosts say that members should be.
func (r *replica) hostSeeds() []string {
	var seeds []string
	for _, host := range r.hosts.List() {
		seeds = append(seeds, net.JoinHostPort(host.Spec.Enrolment.Address, strconv.Itoa(int(host.Spec.Enrolment.GossipPort))))
	}
	return seeds
}

// liveSeeds is this replica and a few other live members, for a host that joins.
func (r *replica) liveSeeds() []string {
	seeds := []string{r.gossipAddress().String()}
	members := r.gossip.Members()
	for _, i := range rand.Perm(len(members)) {
		if member := members[i]; len(seeds) < seedsPerHost && member.State == membership.Alive && member.Address != r.gossipAddress() {
			seeds = append(seeds, member.Address.String())
		}
	}
	return seeds
}
