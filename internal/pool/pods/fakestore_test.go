package pods

import (
	"context"
	"errors"
	"strings"
	"sync"

	corev1 "k8s.io/api/core/v1"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/pool/copies"
	"github.com/vmpool/vmpool/internal/pool/pooltest"
	"github.com/vmpool/vmpool/internal/pool/snapshots"
)

var testManifest = "sha256:" + strings.Repeat("ab", 32)

// savedMachine has a size that podspec.Size gives no pod.
var savedMachine = &podv1.Machine{Vcpus: 5, MemoryBytes: 5 << 20, Charge: &podv1.Resources{Pods: 1}}

// fakeStore stands for all that keeps snapshots, on the hosts and in the leader.
type fakeStore struct {
	mu sync.Mutex
	storeState
	onCopies   func(*hostv1.SnapshotName)
	onSnapshot func(namespace, name string)
}

type storeState struct {
	// slow keeps snapshots from being durable, and lost takes every copy away.
	slow, lost bool
	// saveFailure is what hosts say to a suspension, and unrestorable names those that fail a restore.
	saveFailure  string
	unrestorable map[string]bool
	// slowRestore leaves a restoring VM starting, and slowThaw does once it has been released.
	slowRestore, slowThaw bool
	// slowSave leaves a suspension without an outcome.
	slowSave bool
	quota    error
	// onDelete is the answer to SaveOnDelete.
	onDelete error

	holders     map[string][]string
	wanted      map[string]*hostv1.SnapshotName
	vmSnapshots map[string]snapshots.Found
}

func newFakeStore() *fakeStore {
	return &fakeStore{storeState: storeState{
		unrestorable: map[string]bool{}, holders: map[string][]string{},
		wanted: map[string]*hostv1.SnapshotName{}, vmSnapshots: map[string]snapshots.Found{},
	}}
}

// change edits the state, and tells of every snapshot. The only VMSnapshot that tests use is ns/base.
func (s *fakeStore) change(edit func(*storeState)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	edit(&s.storeState)
	for _, name := range s.wanted {
		s.onCopies(name)
	}
	if s.onSnapshot != nil {
		s.onSnapshot("ns", "base")
	}
}

func (s *fakeStore) state() storeState {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.storeState
}

func (s *fakeStore) kept() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.wanted)
}

func (s *fakeStore) CanKeep(string, int64) error { return s.state().quota }

func (s *fakeStore) Want(want copies.Want) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.wanted[want.Name.GetId()] = want.Name
}

func (s *fakeStore) Release(id string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.wanted, id)
}

func (s *fakeStore) Status(id string) copies.Status {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.lost || s.holders[id] == nil {
		return copies.Status{Lost: s.lost}
	}
	return copies.Status{
		Manifest: testManifest, Origin: &snapshotv1.Origin{Machine: savedMachine}, Holders: s.holders[id],
		Wanted: 1, Shortfall: "the pool has only 1 host", Durable: !s.slow,
	}
}

func (s *fakeStore) Source(string, string) (*snapshotv1.Source, error) {
	return &snapshotv1.Source{Subject: &snapshotv1.Subject{Kind: &snapshotv1.Subject_Manifest{Manifest: testManifest}}}, nil
}

func (s *fakeStore) OnChange(changed func(*hostv1.SnapshotName)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.onCopies = changed
}

type fakeSnapshots struct{ store *fakeStore }

func (f fakeSnapshots) Lookup(namespace, name string) (snapshots.Found, error) {
	f.store.mu.Lock()
	defer f.store.mu.Unlock()
	if found, ready := f.store.vmSnapshots[namespace+"/"+name]; ready {
		return found, nil
	}
	return snapshots.Found{}, errors.New("there is no VMSnapshot " + name)
}

func (f fakeSnapshots) SaveOnDelete(context.Context, *corev1.Pod, string) error {
	return f.store.state().onDelete
}

func (f fakeSnapshots) OnChange(changed func(namespace, name string)) (func(), error) {
	f.store.mu.Lock()
	defer f.store.mu.Unlock()
	f.store.onSnapshot = changed
	return func() {}, nil
}

// savingHost is a host that suspends and restores as its fakeStore says.
type savingHost struct {
	*pooltest.Host
	name  string
	store *fakeStore
}

func (h savingHost) EnsurePod(ctx context.Context, request *hostv1.EnsurePodRequest) (*hostv1.EnsurePodResponse, error) {
	if request.GetRestore() != nil {
		h.admitRestore(request)
	}
	id := request.GetSuspend().GetName().GetId()
	var suspension *hostv1.Suspension
	if failure := h.store.state().saveFailure; id != "" && failure != "" {
		suspension = &hostv1.Suspension{SnapshotId: id, Outcome: &hostv1.Suspension_Failure{Failure: failure}}
	} else if id != "" && !h.store.state().slowSave {
		suspension = &hostv1.Suspension{SnapshotId: id, Outcome: &hostv1.Suspension_Manifest{Manifest: testManifest}}
		h.store.change(func(s *storeState) { s.holders[id] = []string{h.name} })
	}
	h.Change(func(s *pooltest.HostState) {
		if report := s.Pods[request.GetPod().GetUid()]; report != nil {
			report.Suspension = suspension
		}
	})
	return h.Host.EnsurePod(ctx, request)
}

func (h savingHost) admitRestore(request *hostv1.EnsurePodRequest) {
	report := pooltest.RunningReport(request.GetPod(), request.GetGeneration())
	h.store.mu.Lock()
	if h.store.unrestorable[h.name] {
		report.VmState, report.Status, report.RestoreFailure = hostv1.VMState_VM_STATE_NOT_RESTORED, nil, "a chunk is missing"
	} else if hold := request.GetRestore().GetHold(); h.store.slowRestore || h.store.slowThaw || hold {
		report.VmState, report.Status = hostv1.VMState_VM_STATE_STARTING, &podv1.Status{Phase: podv1.Phase_PHASE_PENDING}
		report.AwaitsRelease = hold && !h.store.slowRestore
	}
	h.store.mu.Unlock()
	h.Change(func(s *pooltest.HostState) {
		if last := s.Pods[report.GetUid()]; last == nil || last.GetAwaitsRelease() {
			s.Pods[report.GetUid()] = report
		}
	})
}
