//go:build integration

package qemu_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/qemu"
	"github.com/vmpool/vmpool/internal/qemu/qemutest"
)

// BenchmarkOverhead gives the memory figures of docs/vms.md.
func BenchmarkOverhead(b *testing.B) {
	for _, size := range []struct{ vcpus, mib int64 }{{1, 128}, {1, 256}, {1, 1024}, {2, 4096}, {8, 16384}} {
		b.Run(fmt.Sprintf("%dcpu-%dMiB", size.vcpus, size.mib), func(b *testing.B) {
			machine := &podv1.Machine{Vcpus: uint32(size.vcpus), MemoryBytes: size.mib << 20, DiskBytes: 1 << 30}
			vm := qemutest.Start(b, qemu.Spec{Machine: machine})
			hello, err := qemutest.Prepare(b, vm, "idle").Hello(b.Context())
			require.NoError(b, err)
			usage, err := vm.Usage()
			require.NoError(b, err)
			changed := changedGuestBytes(b, vm.PID())
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(float64(machine.MemoryBytes-hello.AvailableMemoryBytes)/(1<<20), "guest-MiB")
			b.ReportMetric(float64(usage.MemoryBytes-changed)/(1<<20), "qemu-MiB")
			b.ReportMetric(float64(changed)/(1<<20), "changed-MiB")
		})
	}
}

// changedGuestBytes is the part of a clone's RAM that is no longer the template's.
func changedGuestBytes(t testing.TB, pid int) int64 {
	maps, err := os.ReadFile(fmt.Sprintf("/proc/%d/smaps", pid))
	require.NoError(t, err)
	_, ram, ok := strings.Cut(string(maps), "/memory\n")
	require.True(t, ok, "the VM maps no template")
	_, rest, _ := strings.Cut(ram, "Anonymous:")
	var kib int64
	_, err = fmt.Sscan(rest, &kib)
	require.NoError(t, err)
	return kib << 10
}

// BenchmarkStart gives the start times of docs/vms.md.
func BenchmarkStart(b *testing.B) {
	launcher := qemutest.Launcher(b)
	for _, boot := range []string{"template", "cold"} {
		b.Run(boot, func(b *testing.B) {
			var running, prepared time.Duration
			for b.Loop() {
				dir, began := b.TempDir(), time.Now()
				vm := qemutest.Start(b, qemu.Spec{Dir: dir, ColdBoot: boot == "cold"})
				running += time.Since(began)
				qemutest.Prepare(b, vm, "timed")
				prepared += time.Since(began)
				require.NoError(b, launcher.Destroy(context.Background(), dir))
			}
			b.ReportMetric(running.Seconds()*1000/float64(b.N), "ms-to-running")
			b.ReportMetric(prepared.Seconds()*1000/float64(b.N), "ms-to-prepared")
		})
	}
}

// BenchmarkSnapshot gives the snapshot figures of docs/vms.md.
func BenchmarkSnapshot(b *testing.B) {
	for _, size := range []struct{ mib, writtenMiB int64 }{{256, 0}, {4096, 0}, {4096, 256}} {
		b.Run(fmt.Sprintf("%dMiB-%dMiB-written", size.mib, size.writtenMiB), func(b *testing.B) {
			h := openStoringHost(b, ownState(b))
			spec := h.spec("source")
			spec.Machine.MemoryBytes = size.mib << 20
			vm, err := h.Start(b.Context(), spec)
			require.NoError(b, err)
			session := runShell(b, vm, busyboxDisk(b, b.TempDir()))
			shell(b, session, fmt.Sprintf("mount -t tmpfs none /data; dd if=/dev/zero of=/data/a bs=1M count=%d; sync", size.writtenMiB))

			times := map[string][]time.Duration{}
			timed := func(name string, step func()) {
				began := time.Now()
				step()
				times[name] = append(times[name], time.Since(began))
			}
			// The first snapshot also stores the bundle and the template.
			var first qemu.Restoration
			timed("first-save", func() { first = h.save(vm) })
			stored, err := h.store.StoredBytes(first.Manifest)
			require.NoError(b, err)
			for b.Loop() {
				var capture *qemu.Capture
				timed("pause", func() { capture = h.capture(vm) })
				from := h.put(capture)
				for _, kind := range []string{"wake", "first-fork", "next-fork"} {
					from.Sole, spec.Dir = kind == "wake", h.spec(kind).Dir
					timed(kind, func() { _, err = h.Restore(b.Context(), spec, from) })
					require.NoError(b, errors.Join(err, h.Destroy(b.Context(), spec.Dir)))
				}
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(float64(stored)/1e6, "stored-MB")
			for name, all := range times {
				slices.Sort(all)
				b.ReportMetric(float64(all[len(all)/2].Milliseconds()), name+"-ms")
			}
		})
	}
}
