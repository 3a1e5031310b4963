package keeper

import (
	"log/slog"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	keeperv1 "github.com/vmpool/vmpool/api/keeper/v1"
	"github.com/vmpool/vmpool/internal/enrol"
	"github.com/vmpool/vmpool/internal/host/keeper/tether"
	"github.com/vmpool/vmpool/internal/pki"
)

func (m *member) identity() identity { return enrol.Follow(m.stateDir) }

func (m *member) serveAsWitness() {
	k := newKeeper(&store{dir: layout(m.t.TempDir())}, record{Informed: true}, &fakeVMs{}, tether.Now, slog.New(slog.DiscardHandler))
	var serving sync.WaitGroup
	serving.Go(func() { k.keepServing(m.t.Context(), newServer(k, m.identity()), m.Address) })
	m.t.Cleanup(serving.Wait)
	require.Eventually(m.t, func() bool { return m.identity().askWitness(m.t.Context(), m.witness, 1) == nil }, time.Minute, time.Millisecond)
}

func TestEachCallIsForOneRole(t *testing.T) {
	ca := newAuthority(t)
	m := newMember(t, ca, "w1")
	m.serveAsWitness()
	// The outcomes of Renew, Deny, Recall and Vouch.
	try := func(client keeperv1.KeeperClient) []codes.Code {
		stream, renewErr := client.Renew(t.Context())
		if renewErr == nil {
			_, renewErr = stream.Recv()
		}
		_, denyErr := client.Deny(t.Context(), &keeperv1.DenyRequest{})
		_, recallErr := client.Recall(t.Context(), &keeperv1.RecallRequest{})
		_, vouchErr := client.Vouch(t.Context(), &keeperv1.VouchRequest{Serial: 1})
		return []codes.Code{status.Code(renewErr), status.Code(denyErr), status.Code(recallErr), status.Code(vouchErr)}
	}
	const ok, denied, shut = codes.OK, codes.PermissionDenied, codes.Unavailable
	assert.Equal(t, []codes.Code{ok, ok, ok, denied}, try(m.leader()))
	assert.Equal(t, []codes.Code{denied, denied, denied, ok}, try(m.dialAs(ca, pki.Host(poolName, "a"), time.Hour)))
	for name, client := range map[string]keeperv1.KeeperClient{
		"a gateway":             m.dialAs(ca, pki.Gateway(poolName), time.Hour),
		"another pool's host":   m.dialAs(ca, pki.Host("theirs", "a"), time.Hour),
		"another CA's host":     m.dialAs(newAuthority(t), pki.Host(poolName, "a"), time.Hour),
		"an expired controller": m.dialAs(ca, pki.Controller(poolName), -time.Second),
	} {
		assert.Equal(t, []codes.Code{shut, shut, shut, shut}, try(client), name)
	}
}

func TestAWitnessIsKnownByItsKey(t *testing.T) {
	ca := newAuthority(t)
	host, w := newMember(t, ca, "a"), newMember(t, ca, "w1")
	w.serveAsWitness()
	ask, listed := host.identity().askWitness, w.witness
	require.NoError(t, ask(t.Context(), listed, 1))
	assert.ErrorIs(t, ask(t.Context(), listed, 0), errDenied)
	assert.ErrorContains(t, ask(t.Context(), witness{"w2", w.Address, w.KeyFingerprint}, 1), "not witness w2")

	host.join(-time.Second)
	w.join(-time.Second)
	assert.ErrorContains(t, ask(t.Context(), listed, 1), "not the enrolled one")
	assert.NoError(t, ask(t.Context(), w.witness, 1), "both certificates have expired for want of a controller")
}
