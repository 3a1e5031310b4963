package host

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"log"
	"os"
	"slices"
	"testing"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/guestlink"
	"github.com/vmpool/vmpool/internal/host/podlog"
	"github.com/vmpool/vmpool/internal/host/records"
	"github.com/vmpool/vmpool/internal/host/worker"
	"github.com/vmpool/vmpool/snapshot"
)

func TestMain(m *testing.M) {
	// A kill is a copy of the state directory, so waiting for a disk's flushes would prove nothing.
	if unix.Access("/dev/shm", unix.W_OK) == nil {
		_ = os.Setenv("TMPDIR", "/dev/shm")
	}
	if err := useCodec(); err != nil {
		log.Fatal(err)
	}
	os.Exit(m.Run())
}

// useCodec has the stores' shared codec make its channels outside any test's bubble.
func useCodec() error {
	dir, err := os.MkdirTemp("", "codec")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	store, err := snapshot.Open(dir, snapshot.Options{})
	if err != nil {
		return err
	}
	defer store.Close()
	lease := store.Begin()
	defer lease.Close()
	_, err = lease.PutBytes(context.Background(), "file", []byte("content"))
	return err
}

func (vm *fakeVM) refuseIfFrozen() error {
	if vm.frozen {
		return guestlink.Errorf(guestv1.Error_CODE_INVALID, "the pod is frozen")
	}
	return nil
}

func (s *session) Freeze(ctx context.Context) (*guestv1.Frozen, error) {
	frozen := &guestv1.Frozen{}
	return frozen, s.when(ctx, func() bool { return !s.vm.ignoresFreeze }, func() error {
		s.vm.frozen, frozen.Status = true, proto.CloneOf(s.vm.status)
		for run, lines := range s.vm.logs {
			frozen.Logs = append(frozen.Logs, &guestv1.LogEnd{Container: run.Container, Run: run.Number, Offset: uint64(len(lines))})
		}
		return nil
	})
}

func (s *session) Thaw(ctx context.Context, thaw *guestv1.Thaw) error {
	return s.when(ctx, func() bool { return !s.vm.ignoresThaw }, func() error {
		if !s.vm.frozen {
			return nil
		}
		if s.vm.refusesThaw || thaw.Prepare == nil || thaw.Sync == nil {
			return guestlink.Errorf(guestv1.Error_CODE_INVALID, "no thaw")
		}
		if s.vm.restored {
			s.vm.thaws[s.vm.uid]++
		}
		s.vm.frozen, s.vm.restored, s.vm.sync = false, false, proto.CloneOf(thaw.Sync)
		s.vm.act()
		return nil
	})
}

func (h handle) Pause(context.Context) error {
	return h.p.step(func() error { h.vm.paused = true; return nil })
}

func (h handle) Resume(context.Context) error {
	return h.p.step(func() error { h.vm.paused = false; return nil })
}

func (h handle) Running(context.Context) (running bool, _ error) {
	h.p.do(func() { running = !h.vm.paused })
	return running, nil
}

// fakeCapture is a fakeVM as a snapshot holds it.
type fakeCapture struct {
	Memory string
	Disks  []string
	Status records.Wire[*podv1.Status]
	Sync   records.Wire[*guestv1.Sync]
	Runs   []podlog.Run
	Logs   [][]byte
	p      *process
}

func (h handle) Capture(ctx context.Context) (worker.Capture, error) {
	if err := h.p.await(ctx, func() bool { return !h.p.slowCapture }); err != nil {
		return nil, err
	}
	c := &fakeCapture{p: h.p}
	return c, h.p.step(func() error {
		if !h.vm.paused || !h.vm.frozen {
			panic("a capture of a pod that runs")
		}
		*c = *h.vm.state()
		c.p = h.p
		return nil
	})
}

func (vm *fakeVM) state() *fakeCapture {
	c := &fakeCapture{Memory: vm.memory, Disks: slices.Clone(vm.disks), Status: records.WireOf(proto.CloneOf(vm.status)), Sync: records.WireOf(vm.sync)}
	for run, lines := range vm.logs {
		c.Runs, c.Logs = append(c.Runs, run), append(c.Logs, bytes.Clone(lines))
	}
	return c
}

// load returns a paused VM.
func (c *fakeCapture) load(w *world, uid string, disks []string) *fakeVM {
	vm := &fakeVM{world: w, uid: uid, done: make(chan struct{}), logs: map[podlog.Run][]byte{}, paused: true, memory: c.Memory, disks: disks, status: c.Status.Message}
	for i, run := range c.Runs {
		vm.logs[run] = c.Logs[i]
	}
	return vm
}

func (c *fakeCapture) Images() []string { return c.Disks }
func (*fakeCapture) Close()             {}

func (c *fakeCapture) Put(ctx context.Context, lease *snapshot.Lease, _ snapshot.Digest) (worker.Captured, error) {
	if err := c.p.await(ctx, func() bool { return !c.p.slowPut }); err != nil {
		return worker.Captured{}, err
	}
	content, err := json.Marshal(c)
	if err = errors.Join(err, c.p.step(func() error { return c.p.putError })); err != nil {
		return worker.Captured{}, err
	}
	file, err := lease.PutBytes(ctx, "vm", content)
	return worker.Captured{Files: []*snapshotv1.File{file}, Platform: &snapshotv1.Platform{Architecture: "amd64"}}, err
}

func readFile(store *snapshot.Store, manifest snapshot.Digest, name string) ([]byte, error) {
	file, err := store.OpenFile(manifest, name)
	if err != nil {
		return nil, err
	}
	return io.ReadAll(file)
}

func (p *process) Restore(_ context.Context, uid string, _ *podv1.Machine, _ *os.File, from worker.Restoration) (worker.VM, error) {
	var c fakeCapture
	content, err := readFile(p.store, from.Manifest, "vm")
	if err == nil {
		err = json.Unmarshal(content, &c)
	}
	if err != nil {
		return nil, err
	}
	vm := c.load(p.world, uid, from.Images)
	vm.frozen, vm.restored = true, true
	if err := p.step(func() error {
		if old := p.vms[uid]; old != nil && !old.dead {
			panic("two VMs for one pod")
		}
		if p.startError == nil {
			vm.hung, p.vms[uid] = p.mutedBoot, vm
		}
		return p.startError
	}); err != nil {
		return nil, err
	}
	return handle{vm, p}, nil
}

func (*process) Export(ctx context.Context, lease *snapshot.Lease, path string) (*snapshotv1.Dependency, error) {
	file, err := lease.PutBytes(ctx, "disk", []byte(path))
	if err != nil {
		return nil, err
	}
	manifest, err := lease.Commit(&snapshotv1.Manifest{Kind: snapshotv1.Kind_KIND_IMAGE, Files: []*snapshotv1.File{file}})
	return &snapshotv1.Dependency{Kind: snapshotv1.Kind_KIND_IMAGE, Id: snapshot.Sum([]byte(path)).String(), Manifest: manifest.String()}, err
}

func (p *process) Import(_ context.Context, owner string, image *snapshotv1.Dependency) (string, error) {
	manifest, err := snapshot.ParseDigest(image.Manifest)
	if err != nil {
		return "", err
	}
	path, err := readFile(p.store, manifest, "disk")
	if err != nil {
		return "", err
	}
	return "/imported" + string(path), p.step(func() error { p.pins[owner] = true; return nil })
}

func (p *process) FreeBytes() (free uint64, _ error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.freeBytes, nil
}

// Fetch takes an artifact's reference for its manifest.
func (p *process) Fetch(ctx context.Context, lease *snapshot.Lease, source *snapshotv1.Source) (snapshot.Digest, snapshot.FetchStats, error) {
	if uid := source.GetSubject().GetMovingPod(); uid != "" {
		return p.fetchMoving(ctx, lease, uid)
	}
	name := source.GetSubject().GetManifest()
	if name == "" {
		name = source.GetArtifact().GetReference()
	}
	manifest, err := snapshot.ParseDigest(name)
	if err = errors.Join(err, p.await(ctx, func() bool { return !p.slowFetch }), p.step(nothing)); err != nil {
		return manifest, snapshot.FetchStats{}, err
	}
	var remotes []snapshot.Remote
	if len(source.Peers) > 0 || source.Artifact != nil {
		remotes = append(remotes, p.elsewhere.AsRemote())
	}
	stats, err := lease.Fetch(ctx, manifest, remotes, snapshot.FetchOptions{})
	return manifest, stats, err
}

func (p *process) Push(ctx context.Context, manifest snapshot.Digest, _ *snapshotv1.Artifact) (string, error) {
	lease := p.elsewhere.Begin()
	defer lease.Close()
	_, err := lease.Fetch(ctx, manifest, []snapshot.Remote{p.store.AsRemote()}, snapshot.FetchOptions{})
	return manifest.String(), err
}
