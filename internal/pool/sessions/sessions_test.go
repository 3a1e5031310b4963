package sessions

import (
	"context"
	"log/slog"
	"math"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/hostclient"
	"github.com/vmpool/vmpool/internal/pool/addresses"
	"github.com/vmpool/vmpool/internal/pool/election"
	"github.com/vmpool/vmpool/internal/pool/ledger"
	"github.com/vmpool/vmpool/internal/pool/pooltest"
)

const epoch = 5

func follow(t *testing.T, host *pooltest.Host) (*Manager, *ledger.Ledger, context.Context) {
	client, err := hostclient.Dial(pooltest.ServeHost(t, host))
	require.NoError(t, err)
	t.Cleanup(func() { _ = client.Close() })
	span, err := addresses.NewRange(netip.MustParsePrefix("10.0.0.0/16"), 24)
	require.NoError(t, err)
	books := ledger.New(ledger.Config{Range: span, Now: time.Now})
	term, resign := context.WithCancelCause(t.Context())
	m := Start(term, Config{
		Epoch: epoch, Ledger: books, Connect: func(string) (*hostclient.Client, error) { return client, nil },
		Overlay: Overlay{PodRange: "10.0.0.0/16", VNI: 7}, Cluster: pooltest.EmptyNetwork{},
		Resign: resign, Logger: slog.New(slog.DiscardHandler),
	})
	t.Cleanup(m.Wait)
	books.SetHosts(map[string]ledger.HostSpec{"a": {Address: netip.MustParseAddr("192.0.2.1")}})
	m.Follow("a")
	return m, books, term
}

func TestAHostIsFencedRoutedAndGivenNumberedOrders(t *testing.T) {
	host := pooltest.NewHost(5)
	m, books, _ := follow(t, host)
	pooltest.Eventually(t, "the host", func() bool { return books.Host("a").Obstacle == "" })
	assert.EqualValues(t, epoch, host.State().Epoch)
	assert.EqualValues(t, 7, host.State().Routes.GetVni())

	require.NoError(t, m.EnsurePod("a", &hostv1.EnsurePodRequest{Generation: 1, Pod: &podv1.Pod{Uid: "p"}}, nil))
	assert.Contains(t, books.Pod("p", "a").Reports, "a")
	require.NoError(t, m.EnsurePod("a", &hostv1.EnsurePodRequest{Generation: 1, Pod: &podv1.Pod{Uid: "p"}}, nil))
	orders := host.State().Ensured
	assert.EqualValues(t, epoch, orders[1].GetOrder().GetEpoch())
	assert.Greater(t, orders[1].GetOrder().GetSequence(), orders[0].GetOrder().GetSequence())

	books.SetHosts(map[string]ledger.HostSpec{"b": {Address: netip.MustParseAddr("192.0.2.2")}})
	pooltest.Eventually(t, "a route to the new host", func() bool { return len(host.State().Routes.GetPeers()) == 2 })
	books.RemoveHost("b")
	pooltest.Eventually(t, "that route to go", func() bool { return len(host.State().Routes.GetPeers()) == 1 })

	m.Unfollow("a")
	assert.ErrorContains(t, m.RemovePod("a", "p", 1), "not answering")
}

func TestAHigherEpochEndsTheTerm(t *testing.T) {
	host := pooltest.NewHost(5)
	host.Change(func(s *pooltest.HostState) { s.Epoch = epoch + 1 })
	_, _, term := follow(t, host)
	pooltest.Eventually(t, "the end of the term", func() bool { return term.Err() != nil })
	assert.Equal(t, &election.StaleEpoch{Host: "a", Highest: epoch + 1}, context.Cause(term))
}

func TestAnEpochThatCannotBePassedCostsOnlyThatHost(t *testing.T) {
	host := pooltest.NewHost(5)
	host.Change(func(s *pooltest.HostState) { s.Epoch = math.MaxUint64 })
	_, books, term := follow(t, host)
	pooltest.Eventually(t, "the host to be given up", func() bool { return books.Host("a").Link == ledger.Unreachable })
	assert.Contains(t, books.Host("a").Detail, "impossible epoch")
	assert.NoError(t, term.Err())
}
