package volumes

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/host/records"
	"github.com/vmpool/vmpool/internal/host/snapshots"
)

const (
	id   = "pvc-1"
	size = 1 << 20
)

type fixture struct {
	*Store
	t   *testing.T
	dir string
}

func open(t *testing.T, dir string) *fixture {
	logger := slog.New(slog.DiscardHandler)
	stored, err := records.Open(dir)
	require.NoError(t, err)
	holder, err := snapshots.Open(snapshots.Config{Dir: filepath.Join(dir, "store"), Records: stored, Logger: logger, Registerer: prometheus.NewRegistry()})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, errors.Join(holder.Close(), stored.Close())) })
	f := &fixture{t: t, dir: dir, Store: &Store{config: Config{Records: stored, Snapshots: holder, Logger: logger}}}
	f.restart()
	return f
}

func (f *fixture) restart() {
	var err error
	f.Store, err = Open(f.config)
	require.NoError(f.t, err)
}

func blank(serial uint64) *hostv1.VolumeUse {
	return &hostv1.VolumeUse{Id: id, Serial: serial, SizeBytes: size, Start: &hostv1.VolumeUse_Blank_{Blank: &hostv1.VolumeUse_Blank{Block: true}}}
}

func after(last, serial uint64) *hostv1.VolumeUse {
	return &hostv1.VolumeUse{Id: id, Serial: serial, SizeBytes: size, Start: &hostv1.VolumeUse_Disk{Disk: last}}
}

func (f *fixture) prepare(uid string, use *hostv1.VolumeUse, occasion Occasion) error {
	f.Promise(uid, []*hostv1.VolumeUse{use})
	return f.Prepare(f.t.Context(), use, occasion, func() *snapshotv1.Source { return use.GetCopy() })
}

// run begins a use, and returns the first bytes of its disk before it writes others.
func (f *fixture) run(uid string, use *hostv1.VolumeUse, occasion Occasion, text string) string {
	f.t.Helper()
	require.NoError(f.t, f.prepare(uid, use, occasion))
	require.NoError(f.t, f.Begin(use, uid, 1))
	disk, err := os.OpenFile(f.Paths(uid)[0], os.O_RDWR, 0)
	require.NoError(f.t, err)
	defer disk.Close()
	found := make([]byte, 3)
	_, readErr := disk.ReadAt(found, 0)
	_, writeErr := disk.WriteAt([]byte(text), 0)
	require.NoError(f.t, errors.Join(readErr, writeErr))
	return string(found)
}

func (f *fixture) close(serial uint64) uint64 {
	f.t.Helper()
	begun, err := f.Close(id, serial)
	require.NoError(f.t, err)
	return begun
}

func (f *fixture) disks() []string {
	names, err := filepath.Glob(filepath.Join(f.dir, "volumes", id, "disk.*"))
	require.NoError(f.t, err)
	return names
}

func TestADiskPassesFromPodToPodOnlyOnceItIsClosed(t *testing.T) {
	f := open(t, t.TempDir())
	assert.Equal(t, "\x00\x00\x00", f.run("first", blank(1), First, "one"))
	_, err := f.Close(id, 1)
	require.ErrorIs(t, err, ErrInUse)
	require.ErrorIs(t, f.Drop(id, 1), ErrInUse)
	require.ErrorIs(t, f.prepare("second", after(1, 2), First), ErrInUse)

	f.restart()
	assert.Equal(t, "one", f.run("first", blank(1), First, "two"), "a repeated order makes no blank disk")
	f.Release("first")
	assert.EqualValues(t, 1, f.close(1))
	f.restart()
	require.ErrorIs(t, f.prepare("first", blank(1), Again), ErrClosed)
	assert.Equal(t, "two", f.run("second", after(1, 2), First, "six"))
	assert.EqualValues(t, size, f.Bytes())

	f.Release("first")
	f.Release("second")
	require.NoError(t, f.Drop(id, 1))
	require.Len(t, f.disks(), 1, "a late order spares a later use's disk")
	require.NoError(t, f.Drop(id, 2))
	assert.Empty(t, f.disks())
	assert.Empty(t, f.Inventory().Disks)
	require.ErrorContains(t, f.prepare("third", after(2, 3), First), "does not have the disk")
	require.ErrorContains(t, f.prepare("third", blank(3), Again), "no longer has the disk")
}

func TestAUseThatIsClosedBeforeItBeginsNeverDoes(t *testing.T) {
	f := open(t, t.TempDir())
	f.run("first", blank(1), First, "one")
	f.Release("first")
	require.NoError(t, f.prepare("late", blank(2), First))
	assert.EqualValues(t, 1, f.close(2))
	f.restart()
	require.ErrorIs(t, f.Begin(blank(2), "late", 1), ErrClosed)
	f.Sweep(time.Now())
	assert.Len(t, f.disks(), 1)
	assert.Equal(t, "one", f.run("next", after(1, 3), First, "two"))
}

func TestAPodWithoutRecordsKeepsWhatItHasBegun(t *testing.T) {
	f := open(t, t.TempDir())
	f.run("first", blank(1), First, "one")
	f.restart()
	f.Promise("first", nil)
	_, err := f.Close(id, 1)
	require.ErrorIs(t, err, ErrInUse)
}

func TestEveryTryAtAWakeStartsFromTheCopy(t *testing.T) {
	f := open(t, t.TempDir())
	f.run("first", blank(1), First, "one")
	lease := f.config.Snapshots.Store().Begin()
	defer lease.Close()
	var manifest string
	put := func(ctx context.Context, disk *os.File) error {
		digest, err := Put(ctx, lease, disk, "volumes", "")
		manifest = digest.String()
		return err
	}
	require.ErrorContains(t, f.Read(t.Context(), id, 1, true, put), "no disk at rest")
	f.Release("first")
	f.close(1)
	require.NoError(t, f.Read(t.Context(), id, 1, true, put))

	wake := blank(2)
	wake.Start = &hostv1.VolumeUse_Copy{Copy: &snapshotv1.Source{Subject: &snapshotv1.Subject{Kind: &snapshotv1.Subject_Manifest{Manifest: manifest}}}}
	assert.Equal(t, "one", f.run("first", wake, Wake, "bad"))
	assert.Equal(t, "one", f.run("first", wake, Wake, "two"))
	assert.Equal(t, "two", f.run("first", wake, Again, "six"))
	wake.Serial, wake.SizeBytes = 3, 2*size
	require.ErrorContains(t, f.prepare("other", wake, First), "is no copy of a volume of 2097152 bytes")
}

func TestTheNextUseEndsACopyBeforeItCanWrite(t *testing.T) {
	f := open(t, t.TempDir())
	f.run("first", blank(1), First, "one")
	f.Release("first")
	f.close(1)
	reading, outcome := make(chan struct{}), make(chan error, 1)
	go func() {
		outcome <- f.Read(t.Context(), id, 1, true, func(ctx context.Context, _ *os.File) error {
			close(reading)
			<-ctx.Done()
			assert.EqualValues(t, 1, f.Inventory().Disks[0].Serial)
			return ctx.Err()
		})
	}()
	<-reading
	f.run("second", after(1, 2), First, "two")
	require.ErrorContains(t, <-outcome, "needed for something else")
}

func TestADamagedVolumeIsReportedAndKept(t *testing.T) {
	for name, spoil := range map[string]func(dir string) error{
		"corrupt record": func(dir string) error { return os.WriteFile(filepath.Join(dir, "record"), []byte("?"), 0o600) },
		"missing record": func(dir string) error { return os.Remove(filepath.Join(dir, "record")) },
		"short disk":     func(dir string) error { return os.Truncate(filepath.Join(dir, "disk.1"), 3) },
	} {
		t.Run(name, func(t *testing.T) {
			f := open(t, t.TempDir())
			f.run("first", blank(1), First, "one")
			require.NoError(t, spoil(filepath.Join(f.dir, "volumes", id)))
			f.restart()
			f.Sweep(time.Now())
			assert.NotEmpty(t, f.Inventory().Disks[0].Damage)
			_, err := f.Close(id, 1)
			require.Error(t, err, "the host cannot say that nothing has begun")
			require.Error(t, f.prepare("first", blank(1), Again))
			require.Len(t, f.disks(), 1)

			f.run("second", blank(2), First, "two")
			aside, err := filepath.Glob(filepath.Join(f.dir, "damaged", id+"-*", "disk.1"))
			require.NoError(t, err)
			assert.Len(t, aside, 1)
		})
	}
}

func TestVolumesOfVersion1OpenWhole(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, os.CopyFS(dir, os.DirFS("testdata/v1")))
	f := open(t, dir)
	assert.Equal(t, "AAAA", f.ID())
	assert.Equal(t, &entry{Volume: records.Volume{Serial: 4, File: 2, Bytes: 4, PodUID: "uid-1", Generation: 3, Closed: 3}}, f.entries[id])

	pods, err := f.config.Records.Pods()
	require.NoError(t, err)
	require.NoError(t, pods[0].Damage)
	use := pods[0].Desired.Uses()[0]
	assert.Equal(t, []any{id, uint64(4), int64(4), "AAAA", uint64(3)}, []any{use.Id, use.Serial, use.SizeBytes, use.Store, use.GetDisk()})
	assert.Equal(t, "one", f.run("uid-1", use, Again, "two"))
}
