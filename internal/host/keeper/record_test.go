package keeper

import (
	"bytes"
	"fmt"
	"math"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	keeperv1 "github.com/vmpool/vmpool/api/keeper/v1"
	"github.com/vmpool/vmpool/internal/pki"
)

func (f *fixture) problem() string {
	a, _ := f.answer(question{})
	return a.Problem
}

func TestTheDeadlineOutlastsTheKeeperButNotTheBoot(t *testing.T) {
	withKeeper(t, func(t *testing.T, f *fixture) {
		f.give(offer(1, lease, witnesses(2)...))
		f.pass(10 * time.Second)
		require.NoError(t, f.grantOnce(&keeperv1.Grant{Epoch: 1, Serial: 1}))
		f.pass(5 * time.Second)
		f.stop()
		f.fake.stopped = true
		f.start()
		f.expectPauseIn(lease - 5*time.Second)

		f.give(offer(2, lease, witnesses(2)...))
		f.bootID, f.booted = "second", time.Now()
		f.restart()
		assert.True(t, f.vmsNow().stopped)
		f.setWitnesses(map[string]time.Duration{"w2": 0})
		f.pass(5 * time.Second)
		assert.False(t, f.vmsNow().stopped)
	})
}

func TestAWitnessKeepsItsDenials(t *testing.T) {
	withKeeper(t, func(t *testing.T, f *fixture) {
		require.NoError(t, f.denyAll(map[string]uint64{"a": 5}))
		assert.Equal(t, codes.Unavailable, status.Code(f.vouchFor("c", 1)), "a new witness")
		assert.True(t, f.nextAsk().WantsDenials)
		require.NoError(t, f.grantOnce(&keeperv1.Grant{Epoch: 1, Denials: &keeperv1.DenyRequest{Serials: map[string]uint64{"b": 7}}}))
		require.NoError(t, f.denyAll(map[string]uint64{"a": 4}))
		f.restart()
		assert.False(t, f.nextAsk().WantsDenials)
		f.pass(time.Minute)
		assert.Equal(t, codes.FailedPrecondition, status.Code(f.vouchFor("a", 5)))
		assert.Equal(t, codes.FailedPrecondition, status.Code(f.vouchFor("b", 6)))
		assert.Equal(t, codes.FailedPrecondition, status.Code(f.vouchFor("b", 0)))
		assert.NoError(t, f.vouchFor("a", 6))

		f.pass(time.Second)
		recalled, err := f.as(pki.Controller(poolName)).Recall(t.Context(), &keeperv1.RecallRequest{Hosts: []string{"a", "b"}})
		require.NoError(t, err)
		assert.Equal(t, time.Second, recalled.Quiet["a"].AsDuration())
		assert.Equal(t, time.Minute+time.Second, recalled.Quiet["b"].AsDuration())
	})
}

func TestTheLargestRecordFitsItsRoom(t *testing.T) {
	withKeeper(t, func(t *testing.T, f *fixture) {
		name := func(i int) string { return fmt.Sprintf("%0253d", i) }
		all := witnesses(maxWitnesses)
		for i := range all {
			all[i].Name, all[i].Address = name(i), netip.MustParseAddrPort("[2001:db8:1111:1111:1111:1111:1111:1111]:65535")
		}
		f.give(offer(math.MaxUint64, maxDuration, all...))
		serials := map[string]uint64{}
		for i := range maxHosts {
			serials[name(i)] = math.MaxUint64
		}
		require.NoError(t, f.denyAll(serials))
		require.NoError(t, f.denyAll(map[string]uint64{name(0): 1, name(maxHosts): math.MaxUint64}))
		file, err := os.Stat(f.dir.record(0))
		require.NoError(t, err)
		assert.EqualValues(t, recordBytes, file.Size())
		assert.Error(t, f.vouchFor(name(0), 2), "it was told again")
		assert.NoError(t, f.vouchFor(name(1), 2), "it was told longest ago")

		serials[name(maxHosts)] = 1
		assert.ErrorContains(t, f.denyAll(serials), "at most 1024 hosts")
		assert.ErrorContains(t, f.denyAll(map[string]uint64{strings.Repeat("a", 254): 1}), "not the name of a host")
		for i := range 2 * maxHosts {
			f.pass(time.Microsecond)
			require.NoError(t, f.vouchFor(fmt.Sprint("other-", i), 1))
		}
		assert.Len(t, f.vouched, maxHosts)
	})
}

func TestEitherCopyOfTheRecordIsEnough(t *testing.T) {
	withKeeper(t, func(t *testing.T, f *fixture) {
		f.give(offer(3, lease, witnesses(2)...))
		require.NoError(t, f.denyAll(map[string]uint64{"a": 5}))
		for copy := range 2 {
			f.stop()
			require.NoError(t, os.Truncate(f.dir.record(copy), 40))
			f.start()
			assert.Equal(t, codes.FailedPrecondition, status.Code(f.vouchFor("a", 5)))
			assert.Empty(t, f.problem())
		}
		f.expectPauseIn(lease)
	})
}

func TestALostRecordPausesAndVouchesForNobody(t *testing.T) {
	for _, spoil := range []func(path string) error{
		os.Remove,
		func(path string) error {
			content, _ := os.ReadFile(path)
			return os.WriteFile(path, bytes.Replace(content, []byte(`"serial":5`), []byte(`"serial":1`), 1), 0o600)
		},
	} {
		withKeeper(t, func(t *testing.T, f *fixture) {
			f.give(offer(3, lease, witnesses(2)...))
			require.NoError(t, f.denyAll(map[string]uint64{"a": 5}))
			f.pass(time.Second)
			f.stop()
			require.NoError(t, spoil(f.dir.record(0)))
			require.NoError(t, spoil(f.dir.record(1)))
			f.start()
			f.restart()
			assert.True(t, f.vmsNow().stopped)
			assert.Contains(t, f.problem(), "corrupt")
			assert.Equal(t, codes.Unavailable, status.Code(f.vouchFor("a", 5)))
			assert.True(t, f.nextAsk().WantsDenials)

			f.give(offer(3, lease, witnesses(2)...))
			assert.Empty(t, f.problem())
			f.expectPauseIn(lease)
		})
	}
}

func TestANewerRecordIsRefused(t *testing.T) {
	dir := layout(t.TempDir())
	require.NoError(t, (&store{dir: dir}).put(record{}))
	require.NoError(t, os.WriteFile(dir.record(1), []byte("vmpool-keeper 2 and so on"), 0o600))
	_, _, err := load(dir, "boot")
	assert.ErrorIs(t, err, errNewer)
	assert.ErrorContains(t, err, "record.1")
}

func TestADiskThatTakesNoWriteStopsNoRenewalAndNoPause(t *testing.T) {
	withKeeper(t, func(t *testing.T, f *fixture) {
		f.give(offer(1, lease, witnesses(2)...))
		require.NoError(t, os.RemoveAll(string(f.dir)))
		for range 30 {
			f.pass(time.Second)
			require.NoError(t, f.grantOnce(&keeperv1.Grant{Epoch: 2, Serial: 2, Terms: offer(2, time.Minute)}))
		}
		assert.Zero(t, f.vmsNow().pauses)
		assert.Equal(t, uint64(1), f.nextAsk().Serial, "terms that are not stored")
		assert.Contains(t, f.problem(), "cannot write its record")
		for range 2 {
			assert.Equal(t, codes.Unavailable, status.Code(f.denyAll(map[string]uint64{"a": 5})))
		}
		assert.Equal(t, codes.FailedPrecondition, status.Code(f.vouchFor("a", 5)))
		f.expectPauseIn(lease)

		require.NoError(t, os.Mkdir(string(f.dir), 0o700))
		f.pass(saveRetry)
		assert.Empty(t, f.problem())
	})
}
