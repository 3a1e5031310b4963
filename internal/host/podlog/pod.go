// Package podlog stores containers' logs on the host as a kubelet does, in the CRI format and
// layout, and reads them back for `kubectl logs`.
package podlog

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
)

// KeptRuns is how many of a container's runs keep their logs: the newest and the one before.
const KeptRuns = 2

// ErrNotFound says that the host has no log of a run.
var ErrNotFound = errors.New("no such log")

// Layout says where logs go and how large they grow.
type Layout struct {
	// Dir holds NAMESPACE_POD_UID/CONTAINER/RUN.log.
	Dir string
	// LinkDir holds a link to each log, named as log shippers expect.
	LinkDir string
	// A run's log is rotated at MaxFileBytes, and keeps MaxFiles files, at least two.
	MaxFileBytes int64
	MaxFiles     int
	// MaxPodBytes bounds all of a pod's logs together. Zero sets no bound.
	MaxPodBytes int64
}

// Identity names a pod. Its parts must be fit for use in file names.
type Identity struct{ Namespace, Name, UID string }

// Run is one run of a container.
type Run struct {
	Container string
	Number    uint32
}

// Pod is the logs of one pod. It is safe for concurrent use.
type Pod struct {
	layout    Layout
	identity  Identity
	dir       string
	cursorDir string

	mu   sync.Mutex
	logs map[Run]*Log
	// grown is what has been added since the logs were last measured.
	grown int64
}

// Pod returns the logs of a pod, with whatever is on disk already. It keeps its own bookkeeping
// in cursorDir, out of the way of log shippers.
func (l Layout) Pod(identity Identity, cursorDir string) *Pod {
	// Names of up to 253 bytes are legal, but a file name has at most 255.
	name := identity.Name[:min(len(identity.Name), 253-len(identity.Namespace)-len(identity.UID))]
	p := &Pod{
		layout:    l,
		identity:  identity,
		dir:       filepath.Join(l.Dir, identity.Namespace+"_"+name+"_"+identity.UID),
		cursorDir: cursorDir,
		logs:      map[Run]*Log{},
	}
	files, _ := fs.Glob(os.DirFS(p.dir), "*/*.log*")
	for _, file := range files {
		container, name := filepath.Split(file)
		number, _, _ := strings.Cut(name, ".")
		if parsed, err := strconv.ParseUint(number, 10, 32); err == nil {
			p.Log(Run{filepath.Clean(container), uint32(parsed)})
		}
	}
	return p
}

// Log returns the log of a run, which is empty until something is appended.
func (p *Pod) Log(run Run) *Log {
	p.mu.Lock()
	defer p.mu.Unlock()
	if log, known := p.logs[run]; known {
		return log
	}
	id := sha256.Sum256(fmt.Appendf(nil, "%s/%s/%d", p.identity.UID, run.Container, run.Number))
	prefix := fmt.Sprintf("_%s_%s-%x.log", p.identity.Namespace, run.Container, id)
	log := newLog(p.layout, logPaths{
		current: filepath.Join(p.dir, run.Container, fmt.Sprintf("%d.log", run.Number)),
		cursor:  filepath.Join(p.cursorDir, fmt.Sprintf("%s.%d", run.Container, run.Number)),
		link:    filepath.Join(p.layout.LinkDir, p.identity.Name[:min(len(p.identity.Name), 255-len(prefix))]+prefix),
	})
	p.logs[run] = log
	return log
}

// Find returns the log of a run that is known to the host.
func (p *Pod) Find(run Run) (*Log, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if log, known := p.logs[run]; known {
		return log, nil
	}
	return nil, fmt.Errorf("%w: run %d of container %q has not started, or its log is no longer kept", ErrNotFound, run.Number, run.Container)
}

// Prune deletes the logs that a container's newest run has pushed out.
func (p *Pod) Prune(newest Run) error {
	return p.remove(func(run Run) bool {
		return run.Container == newest.Container && uint64(run.Number)+KeptRuns <= uint64(newest.Number)
	})
}

// End ends every log, since no guest is left to add to them.
func (p *Pod) End() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, log := range p.logs {
		log.End()
	}
}

// Close releases the open files. The logs are not ended.
func (p *Pod) Close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, log := range p.logs {
		log.mu.Lock()
		log.closeFile()
		log.mu.Unlock()
	}
}

// Remove deletes all of the pod's logs and links.
func (p *Pod) Remove() error {
	if err := p.remove(func(Run) bool { return true }); err != nil {
		return err
	}
	return os.RemoveAll(p.dir)
}

func (p *Pod) remove(doomed func(Run) bool) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	for run, log := range p.logs {
		if doomed(run) {
			if err := log.remove(); err != nil {
				return err
			}
			delete(p.logs, run)
		}
	}
	return nil
}
