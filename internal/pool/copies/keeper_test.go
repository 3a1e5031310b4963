package copies

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"k8s.io/client-go/tools/record"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/internal/pool/addresses"
	"github.com/vmpool/vmpool/internal/pool/ledger"
	"github.com/vmpool/vmpool/internal/pool/pooltest"
)

const patience = 30 * time.Second

// pool runs on a clock that jumps whenever all else waits.
type pool struct {
	*Keeper
	t       *testing.T
	hosts   *pooltest.Stores
	config  Config
	verdict atomic.Int32
	resign  func()
}

func withPool(t *testing.T, hosts []string, edit func(*pool), test func(*testing.T, *pool)) {
	synctest.Test(t, func(t *testing.T) {
		p := &pool{t: t, hosts: pooltest.NewStores(hosts...), resign: func() {}}
		p.config = Config{
			Settings: Settings{Copies: 2, ReplaceAfter: patience, Transfers: 2}, Orders: p.hosts, Grant: p.hosts.Grant,
			Judge: func(context.Context, *hostv1.SnapshotName, string) (Verdict, error) {
				return Verdict(p.verdict.Load()), nil
			},
			ListedDrops: func(string) []string { return nil }, Recorder: &record.FakeRecorder{}, Logger: slog.New(slog.DiscardHandler),
		}
		if edit != nil {
			edit(p)
		}
		p.elect()
		defer func() { p.resign() }()
		test(t, p)
	})
}

func withRegistry(p *pool) { p.config.Registry = p.hosts }

var abc = []string{"a", "b", "c"}

// elect begins a new term, which knows nothing.
func (p *pool) elect(silent ...string) {
	p.resign()
	podRange, err := addresses.NewRange(netip.MustParsePrefix("10.0.0.0/16"), 24)
	require.NoError(p.t, err)
	p.config.Ledger, p.config.Registerer = ledger.New(ledger.Config{Range: podRange, Now: time.Now}), prometheus.NewRegistry()
	keeper := New(p.config)
	p.Keeper = keeper
	p.hosts.Follow(p.Ledger, silent...)
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error)
	go func() { done <- keeper.Run(ctx) }()
	p.resign = func() {
		cancel()
		assert.NoError(p.t, <-done)
	}
}

func pass(duration time.Duration) {
	time.Sleep(duration)
	synctest.Wait()
}

func podsSnapshot(id string) *hostv1.SnapshotName {
	return &hostv1.SnapshotName{Id: id, OwnerKind: hostv1.SnapshotName_OWNER_KIND_POD, Namespace: "team", OwnerName: id, OwnerUid: "uid-" + id}
}

// saved makes a committed snapshot on host a.
func (p *pool) saved(id string) Want {
	want := Want{Name: podsSnapshot(id)}
	p.Want(want)
	want.Manifest = p.hosts.Save("a", want.Name)
	pass(time.Second)
	require.True(p.t, p.Status(id).Durable, p.Status(id).Why)
	want.Committed = true
	p.Want(want)
	pass(time.Second)
	p.hosts.Orders()
	return want
}

func TestANewSnapshotIsCopiedOnceAndListenersHearOfIt(t *testing.T) {
	withPool(t, abc, nil, func(t *testing.T, p *pool) {
		var durable atomic.Bool
		p.OnChange(func(name *hostv1.SnapshotName) { durable.Store(p.Status(name.GetId()).Durable) })
		p.Want(Want{Name: podsSnapshot("s")})
		pass(time.Minute)
		assert.Empty(t, p.hosts.Orders(), "there is nothing to copy yet")
		manifest := p.hosts.Save("a", podsSnapshot("s"))
		synctest.Wait()
		assert.True(t, durable.Load(), "without any timer")
		pass(time.Hour)
		assert.Equal(t, []string{"hold b"}, p.hosts.Orders())
		status := p.Status("s")
		assert.Equal(t, manifest, status.Manifest)
		assert.Equal(t, []string{"a", "b"}, status.Holders)
	})
}

func TestNeitherARestartOfHostdNorANewLeaderCausesCopying(t *testing.T) {
	withPool(t, abc, nil, func(t *testing.T, p *pool) {
		want := p.saved("s")
		p.hosts.Stop("b")
		pass(patience - time.Second)
		assert.Equal(t, "1 of 2 copies; host b does not answer", p.Status("s").Why)
		p.hosts.Start("b")
		pass(time.Hour)
		p.elect("b")
		p.Want(want)
		pass(patience - time.Second)
		p.hosts.Start("b")
		pass(time.Hour)
		assert.Empty(t, p.hosts.Orders())
	})
}

func TestALostCopyIsReplacedAndTheSurplusDroppedWhenItReturns(t *testing.T) {
	withPool(t, abc, nil, func(t *testing.T, p *pool) {
		p.saved("s")
		p.hosts.Stop("a")
		pass(patience + time.Second)
		assert.Equal(t, []string{"b", "c"}, p.Status("s").Holders)
		p.hosts.Start("a")
		pass(time.Hour)
		assert.Equal(t, []string{"hold c", "drop c"}, p.hosts.Orders())
	})
}

func TestADamagedCopyIsMendedOrElseReplaced(t *testing.T) {
	withPool(t, abc, nil, func(t *testing.T, p *pool) {
		p.saved("s")
		p.hosts.Damage("a", "s")
		pass(time.Minute)
		assert.Equal(t, []string{"hold a"}, p.hosts.Orders())

		p.hosts.Before(func(_ context.Context, call, host string) error {
			if call == "hold" && host == "a" {
				return errors.New("the disk is failing")
			}
			return nil
		})
		p.hosts.Damage("a", "s")
		pass(time.Hour)
		assert.Equal(t, []string{"hold a", "hold c", "drop a"}, p.hosts.Orders())
	})
}

func TestTheLastCopyIsKeptEvenIfDamaged(t *testing.T) {
	withPool(t, []string{"a"}, nil, func(t *testing.T, p *pool) {
		p.saved("s")
		assert.Equal(t, "the pool has only 1 host", p.Status("s").Shortfall)
		p.hosts.Damage("a", "s")
		pass(time.Hour)
		assert.NotContains(t, p.hosts.Orders(), "drop a")
		assert.Contains(t, p.Status("s").Why, "the copy on a is damaged")
		assert.False(t, p.Status("s").Lost)
	})
}

func TestTheRegistryOutlivesEveryHostAndForgetsAPodThatWakes(t *testing.T) {
	withPool(t, abc, withRegistry, func(t *testing.T, p *pool) {
		want := p.saved("s")
		require.Equal(t, []string{p.Status("s").Artifact}, p.hosts.Artifacts())
		for _, host := range abc {
			p.hosts.Stop(host)
			p.hosts.Wipe(host)
		}
		// The reference was never recorded.
		p.elect()
		p.Want(want)
		pass(time.Second)
		assert.Len(t, p.hosts.Holders("s"), 2)

		p.ReleaseOwner("uid-s")
		pass(time.Second)
		assert.Empty(t, p.hosts.Holders("s"))
		assert.Empty(t, p.hosts.Artifacts())
		assert.Empty(t, p.entries)
	})
}

func TestASnapshotIsLostOnlyWhenEveryHostHasSaidSo(t *testing.T) {
	withPool(t, abc, nil, func(t *testing.T, p *pool) {
		p.elect("c")
		p.Want(Want{Name: podsSnapshot("s"), Manifest: "sha256:gone", Committed: true})
		pass(time.Hour)
		assert.False(t, p.Status("s").Lost)
		p.hosts.Start("c")
		assert.True(t, p.Status("s").Lost)
		assert.Empty(t, p.hosts.Orders())
	})
}

func TestADrainHandsCopiesOverAndNeverGivesUpTheLast(t *testing.T) {
	withPool(t, abc, nil, func(t *testing.T, p *pool) {
		p.saved("s")
		p.hosts.Stop("c")
		p.hosts.SetDraining("a", true)
		pass(time.Hour)
		left, why := p.Handover("a")
		assert.Equal(t, 1, left)
		assert.Equal(t, "the snapshot of pod team/s: 1 of 2 copies; host c does not answer", why)
		p.hosts.Start("c")
		pass(time.Second)
		left, _ = p.Handover("a")
		assert.Zero(t, left)
		assert.Equal(t, []string{"hold c", "drop a"}, p.hosts.Orders())

		p.hosts.SetDraining("b", true)
		pass(time.Second)
		left, _ = p.Handover("b")
		assert.Zero(t, left)
		assert.Equal(t, "the pool has only 1 host that is not dead or being drained", p.Status("s").Shortfall)
		p.hosts.SetDraining("c", true)
		pass(time.Hour)
		_, why = p.Handover("c")
		assert.Contains(t, why, "no other host")
		assert.Equal(t, []string{"b", "c"}, p.hosts.Holders("s"))
	})
}

func TestASnapshotThatNobodyWantsGoesOnlyOnTheAPIServersWord(t *testing.T) {
	withPool(t, abc, nil, func(t *testing.T, p *pool) {
		p.saved("s")
		for _, verdict := range []Verdict{Named, Orphaned} {
			p.verdict.Store(int32(verdict))
			p.elect()
			pass(time.Minute)
			assert.Empty(t, p.hosts.Orders())
			left, _ := p.Handover("a")
			assert.Equal(t, verdict == Named, left == 1)
		}
		judge := p.config.Judge
		p.config.Judge = func(context.Context, *hostv1.SnapshotName, string) (Verdict, error) {
			return Disowned, errors.New("no API server")
		}
		p.elect()
		pass(time.Minute)
		assert.Empty(t, p.hosts.Orders())

		p.config.Judge = judge
		p.verdict.Store(int32(Disowned))
		p.elect()
		pass(time.Second)
		assert.Empty(t, p.hosts.Holders("s"))
	})
}

func TestAReleaseIsFinalAndReachesASilentHostLater(t *testing.T) {
	withPool(t, abc, nil, func(t *testing.T, p *pool) {
		want := p.saved("s")
		p.hosts.Stop("b")
		p.Release("s")
		p.Want(want)
		pass(time.Hour)
		assert.Equal(t, []string{"b"}, p.hosts.Holders("s"))
		p.hosts.Start("b")
		pass(time.Second)
		assert.Equal(t, []string{"drop a", "drop b"}, p.hosts.Orders())
	})
}

func TestASecondNameSurvivesTheReleaseOfTheFirst(t *testing.T) {
	withPool(t, abc, nil, func(t *testing.T, p *pool) {
		first := p.saved("first")
		p.hosts.Before(func(_ context.Context, call, _ string) error {
			if call == "hold" {
				time.Sleep(time.Minute)
			}
			return nil
		})
		p.Want(Want{Name: podsSnapshot("second"), Manifest: first.Manifest})
		p.Release("first")
		pass(time.Hour)
		assert.Equal(t, []string{"a", "b"}, p.hosts.Holders("second"))
		assert.Empty(t, p.hosts.Holders("first"))
	})
}

func TestAnotherNamespaceCannotClaimASnapshot(t *testing.T) {
	withPool(t, abc, nil, func(t *testing.T, p *pool) {
		first, thief := p.saved("first"), podsSnapshot("second")
		thief.Namespace = "other"
		p.Want(Want{Name: thief, Manifest: first.Manifest, Committed: true})
		pass(time.Minute)
		assert.Empty(t, p.hosts.Orders())
	})
}

func TestTheQuotaCountsEachManifestOnce(t *testing.T) {
	withPool(t, abc, func(p *pool) { p.config.NamespaceQuota = pooltest.SnapshotBytes * 3 / 2 }, func(t *testing.T, p *pool) {
		first := p.saved("first")
		p.Want(Want{Name: podsSnapshot("twin"), Manifest: first.Manifest})
		p.Want(Want{Name: podsSnapshot("large")})
		p.hosts.Save("a", podsSnapshot("large"))
		pass(time.Minute)
		assert.True(t, p.Status("twin").Durable)
		assert.True(t, p.Status("large").OverQuota)
		assert.Equal(t, "the snapshot takes 1000, and namespace team has used 1000 of its snapshot quota of 1.5Ki", p.Status("large").Why)
		assert.Equal(t, []string{"a"}, p.hosts.Holders("large"))
		assert.NoError(t, p.AdmitBytes("team", 0))
		assert.Error(t, p.AdmitBytes("team", pooltest.SnapshotBytes))
		assert.NoError(t, p.AdmitBytes("other", pooltest.SnapshotBytes))
	})
}

func TestRepairsAreLimitedAndHoldUpNoNewSnapshot(t *testing.T) {
	withPool(t, abc, nil, func(t *testing.T, p *pool) {
		p.hosts.Stop("c")
		for i := range 5 {
			p.saved(fmt.Sprint("s", i))
		}
		p.hosts.Before(func(ctx context.Context, _, _ string) error {
			<-ctx.Done()
			return ctx.Err()
		})
		p.hosts.Start("c")
		p.hosts.Stop("b")
		pass(time.Minute)
		assert.Equal(t, []string{"hold c", "hold c"}, p.hosts.Orders())
		p.hosts.Before(nil)
		p.saved("new")
	})
}

func TestAFullHostIsPassedOverAndFailureIsSaid(t *testing.T) {
	withPool(t, abc, nil, func(t *testing.T, p *pool) {
		p.hosts.Before(func(context.Context, string, string) error { return errors.New("the disk is full") })
		p.Want(Want{Name: podsSnapshot("s")})
		p.hosts.Save("a", podsSnapshot("s"))
		synctest.Wait()
		assert.Equal(t, []string{"hold b", "hold c"}, p.hosts.Orders())
		assert.True(t, p.Status("s").Failing)
		assert.Equal(t, "1 of 2 copies; host b could not make a copy: the disk is full", p.Status("s").Why)
		p.hosts.Before(nil)
		pass(time.Second)
		assert.True(t, p.Status("s").Durable)
	})
}

func TestACopyWithoutAnOwnerIsMendedOrDroppedWithItsSnapshot(t *testing.T) {
	withPool(t, abc, nil, func(t *testing.T, p *pool) {
		want := p.saved("s")
		corrupt := func() {
			p.hosts.Stop("a")
			p.hosts.CorruptRecord("a", "s")
			p.hosts.Start("a")
		}
		corrupt()
		p.verdict.Store(int32(Orphaned))
		p.elect("b")
		pass(time.Second)
		p.hosts.Start("b")
		p.Want(want)
		pass(time.Second)
		assert.Equal(t, []string{"hold a"}, p.hosts.Orders())
		assert.Equal(t, []string{"a", "b"}, p.Status("s").Holders)

		corrupt()
		p.Release("s")
		pass(time.Minute)
		assert.Empty(t, p.Ledger.SnapshotIDs())
	})
}
