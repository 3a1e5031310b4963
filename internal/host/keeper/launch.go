package keeper

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vmpool/vmpool/internal/atomicfile"
	"github.com/vmpool/vmpool/internal/host/keeper/tether"
	"github.com/vmpool/vmpool/internal/qemu/confine"
	"github.com/vmpool/vmpool/internal/qemu/process"
)

const (
	ownProgram   = "/proc/self/exe"
	startTimeout = 10 * time.Second
)

// limits are far above its use. The share lets it run on time beside busy VMs.
var limits = confine.Limits{MilliCPU: 2000, MilliCPUShare: 100_000, MemoryBytes: 512 << 20, Tasks: 1024}

// Site is where a keeper runs.
type Site struct {
	StateDir string
	// Contained and CgroupParent are as for VMs. The keeper's cgroup is beside theirs.
	Contained    bool
	CgroupParent string
}

func (s Site) withCgroups(use func(*confine.Node, *confine.Cgroups) error) error {
	node, err := confine.OpenNode(s.Contained)
	if err != nil {
		return err
	}
	defer node.Close()
	cgroups, err := confine.OpenCgroups(node, path.Clean(s.CgroupParent)+"-keeper")
	if err != nil {
		return err
	}
	return use(node, cgroups)
}

func cgroupName(mark uint32) string { return strconv.FormatUint(uint64(mark), 10) }

var ownBuild = sync.OnceValues(func() (string, error) { return digestOf(ownProgram) })

func digestOf(path string) (string, error) {
	file, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer file.Close()
	sum := sha256.New()
	_, err = io.Copy(sum, file)
	return fmt.Sprintf("%.16x", sum.Sum(nil)), err
}

// install copies this program into the state directory, so that the keeper holds nothing of
// hostd's container or package.
func (l layout) install(build string) (program string, err error) {
	program = filepath.Join(l.programs(), build)
	if _, err := os.Stat(program); !errors.Is(err, fs.ErrNotExist) {
		return program, err
	}
	// A keeper that runs does not need its file.
	if err := errors.Join(os.RemoveAll(l.programs()), os.MkdirAll(l.programs(), 0o700)); err != nil {
		return "", err
	}
	content, err := os.ReadFile(ownProgram)
	if err != nil {
		return "", err
	}
	return program, atomicfile.Write(program, content, 0o700)
}

// clear deletes what only a running keeper needs.
func (l layout) clear() error {
	return errors.Join(os.RemoveAll(l.programs()), unlessMissing(os.Remove(l.file(controlSocket))))
}

// launch starts a keeper, which replaces any other, and returns its first answer.
func (s *Supervisor) launch(ctx context.Context) (answer, error) {
	if _, _, err := load(s.dir, s.bootID); err != nil {
		return answer{}, err
	}
	if err := os.MkdirAll(string(s.dir), 0o700); err != nil {
		return answer{}, err
	}
	program, err := s.dir.install(s.orders.Build)
	if err != nil {
		s.Logger.Warn("cannot copy the keeper into the state directory, so it runs from hostd's own file", "error", err)
		program = ownProgram
	}
	a, err := s.launchFrom(ctx, program)
	if err != nil && program != ownProgram {
		if digest, _ := digestOf(program); digest != s.orders.Build {
			_ = os.Remove(program)
		}
	}
	return a, err
}

func (s *Supervisor) launchFrom(ctx context.Context, program string) (answer, error) {
	log, err := os.OpenFile(s.dir.log(), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		if log, err = os.OpenFile(os.DevNull, os.O_WRONLY, 0); err != nil {
			return answer{}, err
		}
	}
	defer log.Close()
	if size, _ := log.Seek(0, io.SeekEnd); size > maxLogBytes {
		_ = log.Truncate(0)
	}
	logged, _ := log.Seek(0, io.SeekEnd)
	stdin, toKeeper, err := os.Pipe()
	if err != nil {
		return answer{}, err
	}
	defer stdin.Close()
	defer toKeeper.Close()
	var child *process.Process
	given := briefing{Orders: s.orders}
	if err := s.withCgroups(func(node *confine.Node, cgroups *confine.Cgroups) error {
		if child, err = node.Start(confine.Daemon{
			Path: program, Args: []string{processName, Command, s.StateDir}, Env: []string{"GOMAXPROCS=2"},
			Files: []*os.File{stdin, log, log}, Mark: s.mark,
		}); err != nil {
			return err
		}
		given.Cgroups = cgroups.Dirs(cgroupName(s.mark))
		return cgroups.Create(cgroupName(s.mark), limits, child.PID)
	}); err != nil {
		// Without a briefing it ends, and has touched nothing.
		return answer{}, err
	}
	if err := json.NewEncoder(toKeeper).Encode(given); err != nil {
		return answer{}, err
	}
	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	for {
		if a, err := s.dir.ask(question{}); err == nil && a.Process == child.ID {
			return a, nil
		}
		select {
		case <-child.Done():
			return answer{}, fmt.Errorf("it %s: %s", child.Ending(), s.dir.firstLineAfter(logged))
		case <-ctx.Done():
			return answer{}, fmt.Errorf("it does not answer: %w", ctx.Err())
		case <-time.After(5 * time.Millisecond):
		}
	}
}

func (l layout) firstLineAfter(offset int64) string {
	content, _ := os.ReadFile(l.log())
	line, _, _ := bytes.Cut(content[min(offset, int64(len(content))):], []byte("\n"))
	return fmt.Sprintf("%.300s", line)
}

// Running reports whether a state directory has a keeper.
func Running(stateDir string) bool {
	mark, err := confine.Mark(stateDir)
	if err != nil {
		return false
	}
	_, keepers, _ := tether.Marked(mark)
	return len(keepers) > 0
}

// Describe says how a host's lease stands, or what is wrong with it.
func Describe(stateDir string) (string, error) {
	dir := layoutOf(stateDir)
	a, err := dir.ask(question{})
	if err != nil {
		_, r, loadErr := load(dir, "")
		switch {
		case loadErr != nil:
			return "", loadErr
		case Running(stateDir):
			return "", fmt.Errorf("it does not answer: %w", err)
		case r.fenced():
			return "", errors.New("none runs, so any VMs are paused")
		}
		return "none runs yet", nil
	}
	switch {
	case a.Problem != "":
		return "", errors.New(a.Problem)
	case a.Paused:
		return "", errPaused
	case a.Fenced:
		return fmt.Sprintf("process %d holds a lease with %v left", a.Process.PID, a.Left.Round(time.Second)), nil
	}
	return fmt.Sprintf("process %d has no witnesses, and never pauses the VMs", a.Process.PID), nil
}

// Remove ends a keeper, which pauses any VMs that it fences, and deletes its program and cgroup. Its
// record stays, since a witness must not forget its denials. No Supervisor may be running.
func Remove(ctx context.Context, site Site) error {
	mark, err := confine.Mark(site.StateDir)
	if err != nil {
		return unlessMissing(err)
	}
	_, keepers, err := tether.Marked(mark)
	for _, id := range keepers {
		err = errors.Join(err, end(id, unix.SIGKILL))
	}
	dir := layoutOf(site.StateDir)
	if _, statErr := os.Stat(string(dir)); err != nil || statErr != nil {
		return errors.Join(err, unlessMissing(statErr))
	}
	return errors.Join(dir.clear(),
		site.withCgroups(func(node *confine.Node, cgroups *confine.Cgroups) error {
			ctx, cancel := context.WithTimeout(ctx, killTimeout)
			defer cancel()
			return node.RemoveCgroups(ctx, cgroups.Dirs(cgroupName(mark)))
		}))
}
