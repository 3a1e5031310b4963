//go:build integration

package qemu_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/qemu"
)

// link is the source's end of a move.
type link struct {
	net.Conn
	bytesPerSecond int
	// It breaks once limit, if that is set, has been written.
	limit, written atomic.Int64
}

func (l *link) Write(data []byte) (int, error) {
	if limit := l.limit.Load(); l.written.Add(int64(len(data))) > limit && limit > 0 {
		return 0, errors.New("the link broke")
	}
	if l.bytesPerSecond > 0 {
		time.Sleep(time.Duration(len(data)) * time.Second / time.Duration(l.bytesPerSecond))
	}
	return l.Conn.Write(data)
}

// move has the VM arrive as id, in the same state directory. It leaves both copies as they end up.
func (h *storingHost) move(ctx context.Context, vm *qemu.VM, id string, via *link, options qemu.SendOptions) (arrived *qemu.VM, stats qemu.MoveStats, err error) {
	saved, images, err := h.Describe(h.t.Context(), h.lease, vm)
	require.NoError(h.t, err)
	manifest, err := h.lease.Commit(&snapshotv1.Manifest{Kind: snapshotv1.Kind_KIND_POD, Files: saved.Files, Requires: saved.Requires})
	require.NoError(h.t, err)
	var far io.ReadWriteCloser
	via.Conn, far = net.Pipe()
	received := make(chan error, 1)
	go func() {
		var err error
		arrived, err = h.Receive(h.t.Context(), h.spec(id), qemu.Restoration{Manifest: manifest, Images: images}, far)
		received <- err
	}()
	options.Images = images
	stats, err = h.Send(ctx, vm, via, options)
	err = errors.Join(err, <-received)
	return arrived, stats, err
}

// assertSameMemory takes two paused VMs.
func assertSameMemory(t *testing.T, source, target *qemu.VM) {
	want, sourceErr := source.Memory(t.Context())
	got, targetErr := target.Memory(t.Context())
	require.NoError(t, errors.Join(sourceErr, targetErr))
	var stale []int
	for at := 0; at < len(want); at += 4096 {
		if !bytes.Equal(want[at:][:4096], got[at:][:4096]) {
			stale = append(stale, at)
		}
	}
	assert.Empty(t, stale, "pages differ")
}

// counter appends a row of numbers to a file in memory and to one on disk, for as long as the VM lives.
const counter = `(i=0; while :; do i=$((i+1)); echo $i >>/dev/shm/count; echo $i >>/data/count; sync; usleep 20000; done) >/dev/null 2>&1 &
	echo $! >/dev/shm/counter`

const checkCounter = `kill $(cat /dev/shm/counter); sync; echo 3 >/proc/sys/vm/drop_caches
	for file in /dev/shm/count /data/count; do awk '$1 != NR { exit 1 } END { print (NR > 1) }' $file; done`

func TestAVMMovesAgainAndAgainAndSurvivesBrokenMoves(t *testing.T) {
	t.Parallel()
	h := openStoringHost(t, ownState(t))
	source := h.start("source")
	session := runShell(t, source, busyboxDisk(t, t.TempDir()))
	note(t, session, "source")
	// A fork has pages that are neither its own nor the template's.
	vm, session := h.restore("fork", h.save(source))
	require.NoError(t, source.Kill())
	shell(t, session, counter)
	firmware := shell(t, session, sumFirmware)

	for name, sabotage := range map[string]func(*link, context.CancelFunc) qemu.SendOptions{
		"the link broke": func(l *link, _ context.CancelFunc) qemu.SendOptions {
			l.limit.Store(2 << 20)
			return qemu.SendOptions{}
		},
		"context canceled": func(_ *link, cancel context.CancelFunc) qemu.SendOptions {
			return qemu.SendOptions{Progress: func(qemu.MoveProgress) { cancel() }}
		},
		"write to the target": func(l *link, _ context.CancelFunc) qemu.SendOptions {
			return qemu.SendOptions{BeforePause: func(context.Context) error { l.limit.Store(1); return nil }}
		},
	} {
		ctx, cancel := context.WithCancel(t.Context())
		via := new(link)
		_, _, err := h.move(ctx, vm, "broken", via, sabotage(via, cancel))
		cancel()
		require.ErrorContains(t, err, name)
		_, err = h.Attach(t.Context(), h.spec("broken").Dir)
		require.ErrorIs(t, err, qemu.ErrNotRunning)
		require.NoError(t, vm.Resume(t.Context()), name)
	}

	// The next process finds a VM that was sent whole but never handed over.
	unwanted, _, err := h.move(t.Context(), vm, "unwanted", new(link), qemu.SendOptions{})
	require.NoError(t, err)
	require.NoError(t, unwanted.Kill())
	vm.Detach()
	vm, err = h.Attach(t.Context(), h.spec("fork").Dir)
	require.NoError(t, err)
	assert.False(t, running(t, vm))
	note(t, resume(t, vm), "stayed")

	for _, id := range []string{"second", "third"} {
		pauses := 0
		arrived, stats, err := h.move(t.Context(), vm, id, new(link), qemu.SendOptions{BeforePause: func(context.Context) error { pauses++; return nil }})
		require.NoError(t, err)
		t.Logf("%+v", stats)
		assert.Equal(t, 1, pauses)
		assert.Less(t, stats.MemoryBytes, int64(48<<20), "the template's pages are not sent")
		assert.False(t, running(t, vm) || running(t, arrived))
		assertSameMemory(t, vm, arrived)
		require.NoError(t, vm.Kill())
		vm = arrived
		note(t, resume(t, vm), id)
	}
	var disk unix.Stat_t
	require.NoError(t, unix.Stat(h.spec("third").Dir+"/disk.ext4", &disk))
	assert.Less(t, disk.Blocks*512, int64(32<<20))

	from := h.save(vm)
	require.NoError(t, vm.Kill())
	from.Sole = true
	_, session = h.restore("woken", from)
	assert.Equal(t, "1\n1\n", shell(t, session, checkCounter))
	assertNotes(t, session, "source", "stayed", "second", "third")
	assert.Equal(t, firmware, shell(t, session, sumFirmware))
}

func TestAVMThatOutrunsTheLinkIsMovedAllTheSame(t *testing.T) {
	t.Parallel()
	h := openStoringHost(t, ownState(t))
	vm := h.start("source")
	session := runShell(t, vm, busyboxDisk(t, t.TempDir()))
	// The loop fills 8 MB with each of two contents in turn.
	sum := shell(t, session, "cd /dev/shm; head -c 8000000 /dev/urandom | tee a | md5sum; tail -c +2 a >b; cp a c")
	shell(t, session, `cd /dev/shm; (while :; do for from in a b; do dd if=$from of=c bs=1M conv=notrunc; done; done) >/dev/null 2>&1 &`)
	arrived, stats, err := h.move(t.Context(), vm, "target", &link{bytesPerSecond: 30 << 20}, qemu.SendOptions{})
	require.NoError(t, err)
	t.Logf("%+v", stats)
	assertSameMemory(t, vm, arrived)
	require.NoError(t, vm.Kill())
	assert.Greater(t, stats.Passes, 1)
	assert.Equal(t, sum, shell(t, resume(t, arrived), "md5sum </dev/shm/a"))
}

// BenchmarkMove gives the move figures of docs/vms.md.
func BenchmarkMove(b *testing.B) {
	for _, mib := range []int64{256, 4096} {
		b.Run(fmt.Sprint(mib, "MiB"), func(b *testing.B) { benchmarkMove(b, mib) })
	}
}

func benchmarkMove(b *testing.B, mib int64) {
	h := openStoringHost(b, ownState(b))
	h.machine.MemoryBytes = mib << 20
	vm := h.start("0")
	runShell(b, vm, busyboxDisk(b, b.TempDir()))
	var pauses, totals []time.Duration
	var sent int64
	for i := 0; b.Loop(); i++ {
		began := time.Now()
		arrived, stats, err := h.move(b.Context(), vm, fmt.Sprint(i+1), new(link), qemu.SendOptions{})
		require.NoError(b, err)
		require.NoError(b, arrived.Resume(b.Context()))
		pauses, totals = append(pauses, time.Since(stats.PausedAt)), append(totals, time.Since(began))
		require.NoError(b, h.Destroy(b.Context(), h.spec(fmt.Sprint(i)).Dir))
		vm, sent = arrived, stats.MemoryBytes+stats.DiskBytes
	}
	slices.Sort(pauses)
	slices.Sort(totals)
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(float64(sent)/1e6, "sent-MB")
	b.ReportMetric(float64(totals[len(totals)/2].Milliseconds()), "move-ms")
	b.ReportMetric(float64(pauses[len(pauses)/2].Milliseconds()), "pause-ms")
	b.ReportMetric(float64(pauses[len(pauses)-1].Milliseconds()), "worst-pause-ms")
}
