//go:build integration

package qemu_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/bundle"
	"github.com/vmpool/vmpool/internal/guestlink"
	"github.com/vmpool/vmpool/internal/image/imagetest"
	"github.com/vmpool/vmpool/internal/qemu"
	"github.com/vmpool/vmpool/internal/qemu/qemutest"
	"github.com/vmpool/vmpool/snapshot"
)

// storingHost is a host with a store, and one lease that holds all that the test puts there.
type storingHost struct {
	host
	store *snapshot.Store
	lease *snapshot.Lease
}

func openStoringHost(t testing.TB, config qemu.Config) *storingHost {
	store, err := snapshot.Open(filepath.Join(config.StateDir, "store"), snapshot.Options{})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, store.Close()) })
	config.Store = store
	return &storingHost{openHost(t, config), store, store.Begin()}
}

func (h *storingHost) capture(vm *qemu.VM) *qemu.Capture {
	require.NoError(h.t, vm.Pause(h.t.Context()))
	capture, err := h.Capture(h.t.Context(), vm)
	require.NoError(h.t, err)
	require.NoError(h.t, vm.Resume(h.t.Context()))
	return capture
}

func (h *storingHost) put(capture *qemu.Capture) qemu.Restoration {
	defer capture.Close()
	saved, err := capture.Put(h.t.Context(), h.lease, snapshot.Digest{})
	require.NoError(h.t, err)
	manifest, err := h.lease.Commit(&snapshotv1.Manifest{Kind: snapshotv1.Kind_KIND_POD, Files: saved.Files, Requires: saved.Requires})
	require.NoError(h.t, err)
	return qemu.Restoration{Manifest: manifest, Images: capture.Images()}
}

func (h *storingHost) save(vm *qemu.VM) qemu.Restoration { return h.put(h.capture(vm)) }

func (h *storingHost) fetch(manifest snapshot.Digest, from *storingHost) snapshot.FetchStats {
	stats, err := h.lease.Fetch(h.t.Context(), manifest, []snapshot.Remote{from.store.AsRemote()}, snapshot.FetchOptions{Local: h.Offer})
	require.NoError(h.t, err)
	return stats
}

// forget drops every snapshot, and all else that the collectors will let go of.
func (h *storingHost) forget() {
	h.lease.Close()
	h.lease = h.store.Begin()
	require.NoError(h.t, errors.Join(h.Collect(time.Now().Add(100*time.Hour)), h.store.Collect(h.t.Context())))
}

func (h *storingHost) restore(id string, from qemu.Restoration) (*qemu.VM, *guestlink.Client) {
	vm, err := h.Restore(h.t.Context(), h.spec(id), from)
	require.NoError(h.t, err)
	return vm, resume(h.t, vm)
}

func (h *storingHost) entries(dir string) int {
	entries, err := os.ReadDir(filepath.Join(h.state, dir))
	require.NoError(h.t, err)
	return len(entries)
}

func resume(t testing.TB, vm *qemu.VM) *guestlink.Client {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	require.NoError(t, vm.Resume(ctx))
	session, err := vm.Connect(ctx)
	require.NoError(t, err, vm.ConsoleTail())
	return session
}

func running(t *testing.T, vm *qemu.VM) bool {
	var status struct{ Running bool }
	require.NoError(t, vm.Monitor(t.Context(), "query-status", nil, &status))
	return status.Running
}

// note adds a line to a file in memory and to one on disk.
func note(t *testing.T, session *guestlink.Client, line string) {
	shell(t, session, "echo "+line+" | tee -a /dev/shm/notes >>/data/notes; sync")
}

// assertNotes reads the disk, the image and the firmware anew.
func assertNotes(t *testing.T, session *guestlink.Client, lines ...string) {
	want := strings.Repeat(strings.Join(lines, "\n")+"\n", 2)
	assert.Equal(t, want, shell(t, session, "echo 3 >/proc/sys/vm/drop_caches; /bin/busybox cat /dev/shm/notes /data/notes"))
}

const sumFirmware = "dd if=/dev/mem bs=64k skip=15 count=1 2>/dev/null | md5sum"

// editProbe leaves alone the shared file that the probe's result is linked to.
func editProbe(t *testing.T, config qemu.Config, old, replacement string) {
	path := filepath.Join(config.StateDir, "qemu/accelerator.json")
	result, err := os.ReadFile(path)
	require.NoError(t, errors.Join(err, os.Remove(path), os.WriteFile(path, []byte(strings.ReplaceAll(string(result), old, replacement)), 0o600)))
}

// withOtherBundle gives a state directory a bundle of another digest, and no template.
func withOtherBundle(t *testing.T, config qemu.Config) qemu.Config {
	original, err := bundle.Open(config.Bundle)
	require.NoError(t, err)
	config.Bundle = filepath.Join(config.StateDir, "other-bundle")
	for _, file := range original.Files {
		path := filepath.Join(config.Bundle, file.Path)
		require.NoError(t, errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.Link(original.Path(file.Path), path)))
	}
	manifest := original.Manifest
	manifest.QEMUVersion += "-rebuilt"
	require.NoError(t, bundle.WriteManifest(config.Bundle, manifest))
	other, err := bundle.Open(config.Bundle)
	require.NoError(t, err)
	editProbe(t, config, original.Digest, other.Digest)
	require.NoError(t, errors.Join(os.RemoveAll(config.StateDir+"/bundles"), os.RemoveAll(config.StateDir+"/qemu/templates")))
	return config
}

func TestAVMIsSavedAndRestoredAgainAndAgainOnAHostThatLacksAllItRunsOn(t *testing.T) {
	t.Parallel()
	first, second := openStoringHost(t, ownState(t)), openStoringHost(t, withOtherBundle(t, ownState(t)))
	image := busyboxDisk(t, t.TempDir())
	vm := first.start("source")
	session := runShell(t, vm, image)
	note(t, session, "source")
	firmware := shell(t, session, sumFirmware)
	capture := first.capture(vm)
	note(t, session, "later")
	assertNotes(t, session, "source", "later")
	source := record(t, first.spec("source").Dir)
	// The capture alone keeps its template.
	require.NoError(t, first.Destroy(t.Context(), first.spec("source").Dir))
	first.forget()
	from := first.put(capture)
	own, err := first.store.StoredBytes(from.Manifest)
	require.NoError(t, err)
	t.Logf("an idle VM's own chunks take %d bytes", own)
	assert.Less(t, own, int64(6e6))
	second.fetch(from.Manifest, first)

	notes := []string{"source"}
	for round, sole := range []bool{false, true} {
		id := fmt.Sprint("round", round)
		from.Sole = sole
		vm, session = second.restore(id, from)
		second.forget()
		_, err := second.store.Manifest(from.Manifest)
		require.ErrorIs(t, err, snapshot.ErrNotFound)
		r := record(t, second.spec(id).Dir)
		assert.Equal(t, []string{source.Bundle, source.Template}, []string{r.Bundle, r.Template})
		notes = append(notes, id)
		note(t, session, id)
		from = second.save(vm)
		require.NoError(t, second.Destroy(t.Context(), second.spec(id).Dir))
	}
	assert.Empty(t, second.Templates(), "a snapshot's template is not for new VMs")

	assert.Less(t, first.fetch(from.Manifest, second).Bytes, int64(8e6))
	_, session = first.restore("home", from)
	assertNotes(t, session, notes...)
	assert.Equal(t, firmware, shell(t, session, sumFirmware))

	second.forget()
	assert.Empty(t, second.store.Pins())
	for dir, want := range map[string]int{"bundles": 1, "qemu/templates": 0, "qemu/bases": 0, "qemu/scratch": 0} {
		assert.Equal(t, want, second.entries(dir), dir)
	}
}

func TestForksShareABaseThatNoneCanAlter(t *testing.T) {
	t.Parallel()
	h, image := openStoringHost(t, ownState(t)), busyboxDisk(t, t.TempDir())
	source := h.start("source")
	session := runShell(t, source, image)
	note(t, session, "source")
	shell(t, session, "yes | head -c 32000000 >/dev/shm/large")
	from := h.save(source)

	forks := make([]*qemu.VM, 4)
	var group errgroup.Group
	for i := range forks {
		group.Go(func() (err error) {
			forks[i], err = h.Restore(t.Context(), h.spec(fmt.Sprint(i)), from)
			return err
		})
	}
	require.NoError(t, group.Wait())
	assert.Equal(t, 1, h.count("vmpool_qemu_base_build_seconds"))
	base := filepath.Join(h.state, "qemu/bases", record(t, h.spec("0").Dir).Base, "memory")
	for _, fork := range forks {
		assert.False(t, running(t, fork))
		assert.Equal(t, base, procLink(t, fork.PID(), "fd/0"))
		assert.Regexp(t, `flags:\s+0\d*0\n`, procFile(t, fork.PID(), "fdinfo/0"))
		assert.Less(t, changedGuestBytes(t, fork.PID()), int64(1<<20))
		assert.Contains(t, procFile(t, fork.PID(), "status"), "NoNewPrivs:\t1\nSeccomp:\t2\n")
	}
	note(t, resume(t, forks[0]), "first")

	// A paused fork outlives its handle, and its image is found in its slot.
	forks[1].Detach()
	fork, err := h.Attach(t.Context(), h.spec("1").Dir)
	require.NoError(t, err)
	disk, err := fork.AttachDisk(t.Context(), image, imagetest.Filesystem)
	require.NoError(t, err)
	assert.EqualValues(t, 2, disk.Slot)
	assert.False(t, running(t, fork))
	session = resume(t, fork)
	note(t, session, "second")
	assertNotes(t, session, "source", "second")

	require.NoError(t, fork.Kill())
	assert.Equal(t, "source\nsecond\n", shell(t, runShell(t, h.start("1"), image), "cat /data/notes"))
}

func TestAColdBootedVMIsCapturedWhileItStreams(t *testing.T) {
	t.Parallel()
	config := ownState(t)
	config.ColdBoot = true
	h := openStoringHost(t, config)
	vm := h.start("source")
	session := runShell(t, vm, busyboxDisk(t, t.TempDir()))
	note(t, session, "source")
	_, err := h.Capture(t.Context(), vm)
	require.ErrorContains(t, err, "not paused")

	stream := startScript(t, session, "yes")
	flowing, broken := make(chan *podv1.StreamOutput), make(chan error, 1)
	go func() {
		for {
			piece, err := stream.Recv()
			if err != nil {
				broken <- err
				return
			}
			select {
			case flowing <- piece:
			default:
			}
		}
	}()
	awaitOutput := func() {
		select {
		case <-flowing:
		case err := <-broken:
			require.NoError(t, err)
		}
	}
	descriptors := func() int {
		fds, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", vm.PID()))
		require.NoError(t, err)
		return len(fds)
	}
	before := descriptors()
	// A capture that is given up at any point leaves the VM fit for another.
	require.NoError(t, vm.Pause(t.Context()))
	for limit := time.Millisecond; limit < 50*time.Millisecond; limit *= 2 {
		ctx, cancel := context.WithTimeout(t.Context(), limit)
		if capture, err := h.Capture(ctx, vm); err == nil {
			capture.Close()
		}
		cancel()
	}
	require.NoError(t, vm.Resume(t.Context()))
	awaitOutput()
	from := h.save(vm)
	awaitOutput()
	assert.LessOrEqual(t, descriptors(), before+1)
	assert.Zero(t, h.entries("qemu/scratch"))
	require.NoError(t, vm.Kill())

	for _, sole := range []bool{true, false} {
		from.Sole = sole
		vm, session = h.restore(fmt.Sprint(sole), from)
		assertNotes(t, session, "source")
		require.NoError(t, vm.Kill())
	}

	larger := h.spec("larger")
	larger.Machine.MemoryBytes *= 2
	_, err = h.Restore(t.Context(), larger, from)
	assert.ErrorContains(t, err, "it had 1 vCPUs and 256 MiB, and is to have 1 and 512 MiB")
	_, err = h.Restore(t.Context(), h.spec("imageless"), qemu.Restoration{Manifest: from.Manifest})
	assert.ErrorContains(t, err, "it had 1 image disks, and is given 0")

	manifest, err := h.store.Manifest(from.Manifest)
	require.NoError(t, err)
	lost := strings.TrimPrefix(snapshot.Chunks(manifest)[5].String(), "sha256:")
	require.NoError(t, filepath.WalkDir(h.state+"/store", func(path string, _ os.DirEntry, err error) error {
		if strings.Contains(path, lost[4:]) {
			return os.Remove(path)
		}
		return err
	}))
	from.Sole = true
	_, err = h.Restore(t.Context(), h.spec("damaged"), from)
	assert.ErrorIs(t, err, snapshot.ErrDamaged)
	_, err = h.Attach(t.Context(), h.spec("damaged").Dir)
	assert.ErrorIs(t, err, qemu.ErrNotRunning)
}

func TestATemplateComesFromAPeerInPlaceOfTheProbes(t *testing.T) {
	t.Parallel()
	config := ownState(t)
	require.NoError(t, os.RemoveAll(config.StateDir+"/qemu/templates"))
	editProbe(t, config, `"accelerator":`, `"cpuModel": "another", "accelerator":`)
	config.FirstTemplateBytes = qemutest.Machine().MemoryBytes
	peer, h := openStoringHost(t, ownState(t)), openStoringHost(t, config)
	assert.Equal(t, 1, h.entries("qemu/templates"))
	assert.Empty(t, h.Templates())
	size := &snapshotv1.TemplateShape{Vcpus: 1, MemoryBytes: qemutest.Machine().MemoryBytes}
	theirs, err := peer.ExportTemplate(t.Context(), peer.lease, size)
	require.NoError(t, err)

	spec := h.spec("vm")
	spec.FetchTemplate = func(ctx context.Context, lease *snapshot.Lease) (snapshot.Digest, error) {
		_, err := lease.Fetch(ctx, theirs, []snapshot.Remote{peer.store.AsRemote()}, snapshot.FetchOptions{})
		return theirs, err
	}
	vm, err := h.Start(t.Context(), spec)
	require.NoError(t, err)
	qemutest.Prepare(t, vm, "test")
	assert.DirExists(t, filepath.Join(peer.state, "qemu/templates", record(t, spec.Dir).Template))
	assert.Equal(t, 1, h.count("vmpool_qemu_template_build_seconds"))
	assert.Len(t, h.Templates(), 1)

	// Put into the store anew, it has the same name as on the peer.
	require.NoError(t, h.store.Unpin(h.store.Pins()[0].Name))
	h.forget()
	ours, err := h.ExportTemplate(t.Context(), h.lease, size)
	require.NoError(t, err)
	assert.Equal(t, theirs, ours)
}

func TestTheCPUModelIsASetting(t *testing.T) {
	t.Parallel()
	config := ownState(t)
	for model, want := range map[string]string{"Pentium9": "unable to find CPU model", "KnightsMill": "doesn't support requested features"} {
		config.CPUModel = model
		_, err := qemu.NewLauncher(t.Context(), config)
		assert.ErrorContains(t, err, "the CPU model "+model)
		assert.ErrorContains(t, err, want)
	}

	config.CPUModel, config.FirstTemplateBytes = "Nehalem-v1", qemutest.Machine().MemoryBytes
	h := openHost(t, config)
	assert.Equal(t, "Nehalem-v1", h.Platform().CpuModel)
	assert.Contains(t, shell(t, runShell(t, h.start("vm"), busyboxDisk(t, t.TempDir())), "cat /proc/cpuinfo"), "Nehalem")
}
