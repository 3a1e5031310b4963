package records

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vmpool/vmpool/internal/atomicfile"
)

// ballastBytes is set aside so that a host whose disk is full can still record removals.
const ballastBytes = 8 << 20

const lockFile = "hostd.lock"

// ErrLocked says that another process has the state directory open.
var ErrLocked = errors.New("another hostd is using the state directory")

// Store is the records of one state directory, which it holds locked. Callers serialise the
// writes to any one record.
type Store struct {
	dir     string
	lock    *os.File
	ballast sync.Mutex
}

// Open locks a state directory, making it if need be.
func Open(dir string) (*Store, error) {
	// Each VMM runs under a UID of its own and must be able to pass through to its files.
	if err := os.MkdirAll(dir, 0o711); err != nil {
		return nil, fmt.Errorf("make the state directory: %w", err)
	}
	lock, err := os.OpenFile(filepath.Join(dir, lockFile), os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, fmt.Errorf("lock the state directory: %w", err)
	}
	s := &Store{dir: dir, lock: lock}
	if err = unix.Flock(int(lock.Fd()), unix.LOCK_EX|unix.LOCK_NB); errors.Is(err, unix.EWOULDBLOCK) {
		err = fmt.Errorf("%w %s: stop it first", ErrLocked, dir)
	}
	// Every hostd writes the fence as it starts, so its version stands for the whole directory.
	if _, fenceErr := s.Fence(); err == nil && errors.Is(fenceErr, ErrNewer) {
		err = fmt.Errorf("%w; nothing was changed, and VMs keep running: go back to the newer hostd", fenceErr)
	}
	if err == nil {
		err = errors.Join(os.MkdirAll(s.path("pods"), 0o700), os.MkdirAll(s.path("tombstones"), 0o700),
			os.MkdirAll(s.path("snapshots"), 0o700), atomicfile.Sync(dir))
	}
	if err != nil {
		_ = lock.Close()
		return nil, err
	}
	s.removeUnfinishedWrites()
	s.KeepBallast()
	return s, nil
}

// InUse reports whether a process has a state directory open.
func InUse(dir string) bool {
	lock, err := os.Open(filepath.Join(dir, lockFile))
	if err != nil {
		return false
	}
	defer lock.Close()
	return errors.Is(unix.Flock(int(lock.Fd()), unix.LOCK_SH|unix.LOCK_NB), unix.EWOULDBLOCK)
}

// Close releases the lock.
func (s *Store) Close() error { return s.lock.Close() }

func (s *Store) path(elements ...string) string {
	return filepath.Join(s.dir, filepath.Join(elements...))
}

func (s *Store) removeUnfinishedWrites() {
	root := os.DirFS(s.dir)
	// Nothing else in the state directory is open yet, so this serves its other parts too.
	for _, dir := range []string{".", "tombstones", "snapshots", "pods/*", "pods/*/logs", "identity", "images", "network", "qemu"} {
		names, _ := fs.Glob(root, filepath.Join(dir, ".*.tmp*"))
		for _, name := range names {
			_ = os.Remove(s.path(name))
		}
	}
}

// KeepBallast sets space aside again after a full disk used it up. It is best effort.
func (s *Store) KeepBallast() {
	s.ballast.Lock()
	defer s.ballast.Unlock()
	file, err := os.OpenFile(s.path("ballast"), os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return
	}
	defer file.Close()
	_ = unix.Fallocate(int(file.Fd()), 0, 0, ballastBytes)
}

func write[T any](s *Store, path string, record T) error {
	content, err := encode(record)
	if err != nil {
		return fmt.Errorf("encode %s: %w", path, err)
	}
	return s.replace(path, content)
}

func (s *Store) replace(path string, content []byte) (err error) {
	if err = atomicfile.Write(path, content, 0o600); errors.Is(err, unix.ENOSPC) {
		s.ballast.Lock()
		defer s.ballast.Unlock()
		_ = os.Remove(s.path("ballast"))
		err = atomicfile.Write(path, content, 0o600)
	}
	return err
}

// Fence returns the stored fence, which is zero on a new host.
func (s *Store) Fence() (Fence, error) {
	fence, err := read[Fence](s.path("fence"))
	if errors.Is(err, fs.ErrNotExist) {
		return Fence{}, nil
	}
	return fence, err
}

// PutFence replaces the fence.
func (s *Store) PutFence(fence Fence) error { return write(s, s.path("fence"), fence) }

// PodDir is where other state of the pod may be kept. It goes with the pod's records.
func (s *Store) PodDir(uid string) string { return s.path("pods", uid) }

// PutDesired stores the leader's word on a pod. The first one creates the pod.
func (s *Store) PutDesired(uid string, desired Desired) error {
	err := os.Mkdir(s.PodDir(uid), 0o700)
	if err == nil {
		err = atomicfile.Sync(s.path("pods"))
	}
	if err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	return write(s, s.path("pods", uid, "desired"), desired)
}

// PutEnded creates a pod that has both of its records from the start.
func (s *Store) PutEnded(uid string, desired Desired, progress Progress) error {
	draft := "." + uid
	err := s.PutDesired(draft, desired)
	if err == nil {
		err = s.PutProgress(draft, progress)
	}
	if err == nil {
		err = atomicfile.Rename(s.PodDir(draft), s.PodDir(uid))
	}
	return errors.Join(err, os.RemoveAll(s.PodDir(draft)))
}

// PutProgress stores how far a pod has come.
func (s *Store) PutProgress(uid string, progress Progress) error {
	return write(s, s.path("pods", uid, "progress"), progress)
}

// DeletePod deletes a pod's records, all or none.
func (s *Store) DeletePod(uid string) error {
	doomed := s.path("pods", "."+uid)
	if err := atomicfile.Rename(s.PodDir(uid), doomed); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return os.RemoveAll(doomed)
}

// SetAside moves a pod's damaged records, unchanged, out of the way.
func (s *Store) SetAside(uid string) error {
	if err := os.MkdirAll(s.path("damaged"), 0o700); err != nil {
		return err
	}
	err := atomicfile.Rename(s.PodDir(uid), s.path("damaged", uid+"-"+strconv.FormatInt(time.Now().UnixNano(), 10)))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// Pod is the records of one pod. When Damage is set, the rest is whatever could be read.
type Pod struct {
	UID        string
	Desired    Desired
	Progress   Progress
	Suspension Suspension
	Departure  Departure
	Damage     error
}

// Pods reads every pod's records, and clears away what an interrupted creation or deletion left.
// It must not run beside writes.
func (s *Store) Pods() ([]Pod, error) {
	entries, err := os.ReadDir(s.path("pods"))
	if err != nil {
		return nil, err
	}
	var pods []Pod
	for _, entry := range entries {
		if !entry.IsDir() {
			continue
		}
		pod := Pod{UID: entry.Name()}
		if strings.HasPrefix(pod.UID, ".") {
			_ = os.RemoveAll(s.PodDir(pod.UID))
			continue
		}
		if empty := os.Remove(s.PodDir(pod.UID)) == nil; empty {
			continue
		}
		var progressErr, suspensionErr, departureErr error
		pod.Desired, pod.Damage = read[Desired](s.path("pods", pod.UID, "desired"))
		if pod.Damage == nil && pod.Desired.Pod.Message.GetUid() != pod.UID {
			pod.Desired, pod.Damage = Desired{}, fmt.Errorf("%s: %w: it describes another pod", s.PodDir(pod.UID), ErrCorrupt)
		}
		if pod.Progress, progressErr = read[Progress](s.path("pods", pod.UID, "progress")); !errors.Is(progressErr, fs.ErrNotExist) {
			pod.Damage = errors.Join(pod.Damage, progressErr)
		}
		if pod.Suspension, suspensionErr = read[Suspension](s.path("pods", pod.UID, "suspension")); !errors.Is(suspensionErr, fs.ErrNotExist) {
			pod.Damage = errors.Join(pod.Damage, suspensionErr)
		}
		if pod.Departure, departureErr = s.departure(pod.UID); !errors.Is(departureErr, fs.ErrNotExist) {
			pod.Damage = errors.Join(pod.Damage, departureErr)
		}
		pods = append(pods, pod)
	}
	return pods, nil
}

// Tombstone returns a pod's tombstone. A pod that has none gets the zero value, which covers no
// placement.
func (s *Store) Tombstone(uid string) (Tombstone, error) {
	tombstone, err := read[Tombstone](s.path("tombstones", uid))
	if errors.Is(err, fs.ErrNotExist) {
		return Tombstone{}, nil
	}
	return tombstone, err
}

// PutTombstone replaces a pod's tombstone.
func (s *Store) PutTombstone(uid string, tombstone Tombstone) error {
	return write(s, s.path("tombstones", uid), tombstone)
}

// DeleteTombstone forgets a tombstone. A crash may bring it back, which does no harm.
func (s *Store) DeleteTombstone(uid string) error { return os.Remove(s.path("tombstones", uid)) }

// Tombstones returns the UIDs of the pods that have one.
func (s *Store) Tombstones() ([]string, error) { return s.list("tombstones") }

func (s *Store) list(dir string) ([]string, error) {
	entries, err := os.ReadDir(s.path(dir))
	var names []string
	for _, entry := range entries {
		if !strings.HasPrefix(entry.Name(), ".") {
			names = append(names, entry.Name())
		}
	}
	return names, err
}
