// Package process follows a process through a pidfd, whether or not it is a child, without ever
// mistaking another for it.
package process

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// ErrGone means that the process has ended, or that its number now belongs to another.
var ErrGone = errors.New("the process is gone")

// ID names one process for all time.
type ID struct {
	BootID     string `json:"bootID"`
	PID        int    `json:"pid"`
	StartTicks uint64 `json:"startTicks"`
}

// BootID returns what tells this boot of the machine from every other.
var BootID = sync.OnceValues(func() (string, error) {
	id, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return string(bytes.TrimSpace(id)), err
})

// Process is a handle on a process.
type Process struct {
	ID

	pidfd  *os.File
	child  bool
	done   chan struct{}
	ending string // Set before done is closed.
}

// Identify returns the ID of the process that has this number now.
func Identify(pid int) (ID, error) {
	boot, err := BootID()
	if err != nil {
		return ID{}, err
	}
	stat, err := readStat(pid)
	return ID{BootID: boot, PID: pid, StartTicks: stat.startTicks}, err
}

// Adopt follows a child that nothing else waits for, and reaps it when it ends.
func Adopt(pid int) (*Process, error) {
	id, err := Identify(pid)
	var p *Process
	if err == nil {
		p, err = open(id)
	}
	if err != nil {
		_ = unix.Kill(pid, unix.SIGKILL)
		_, _ = unix.Wait4(pid, nil, 0, nil)
		return nil, err
	}
	p.child = true
	go p.watch()
	return p, nil
}

// Find follows a running process, or returns ErrGone.
func Find(id ID) (*Process, error) {
	p, err := open(id)
	if err != nil {
		return nil, err
	}
	// The pidfd is taken first, so whatever passes this check is what it refers to.
	current, err := Identify(id.PID)
	if err == nil && (current != id || p.exited()) {
		err = ErrGone
	}
	if err != nil {
		p.pidfd.Close()
		return nil, err
	}
	go p.watch()
	return p, nil
}

func open(id ID) (*Process, error) {
	fd, err := unix.PidfdOpen(id.PID, 0)
	// The last two say that the number now belongs to a thread.
	if errors.Is(err, unix.ESRCH) || errors.Is(err, unix.EINVAL) || errors.Is(err, unix.ENOENT) {
		return nil, ErrGone
	}
	if err != nil {
		return nil, os.NewSyscallError("pidfd_open", err)
	}
	if err := unix.SetNonblock(fd, true); err != nil {
		unix.Close(fd)
		return nil, err
	}
	return &Process{ID: id, pidfd: os.NewFile(uintptr(fd), "pidfd"), done: make(chan struct{})}, nil
}

func readable(fd uintptr) bool {
	for {
		n, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
		if !errors.Is(err, unix.EINTR) {
			return n > 0
		}
	}
}

func (p *Process) control(use func(fd uintptr)) error {
	raw, err := p.pidfd.SyscallConn()
	if err != nil {
		return err
	}
	return raw.Control(use)
}

func (p *Process) exited() bool {
	exited := true
	_ = p.control(func(fd uintptr) { exited = readable(fd) })
	return exited
}

func (p *Process) watch() {
	defer p.pidfd.Close()
	raw, err := p.pidfd.SyscallConn()
	if err != nil || raw.Read(readable) != nil {
		return // Released.
	}
	p.ending = "ended"
	if p.child {
		var status unix.WaitStatus
		_, err := unix.Wait4(p.PID, &status, unix.WNOHANG, nil)
		if err == nil && status.Signaled() {
			p.ending = "was ended by " + unix.SignalName(status.Signal())
		} else if err == nil {
			p.ending = fmt.Sprintf("exited with status %d", status.ExitStatus())
		}
	}
	close(p.done)
}

// Done is closed when every thread of the process has ended.
func (p *Process) Done() <-chan struct{} { return p.done }

// Ending waits for Done and says how the process ended, as far as is known.
func (p *Process) Ending() string {
	<-p.done
	return p.ending
}

// Signal sends the process a signal, or returns ErrGone.
func (p *Process) Signal(signal unix.Signal) error {
	// Once the process has ended the pidfd is closed, and there is nothing to signal.
	var err error = unix.ESRCH
	_ = p.control(func(fd uintptr) { err = unix.PidfdSendSignal(int(fd), signal, nil, 0) })
	switch {
	case errors.Is(err, unix.ESRCH):
		return ErrGone
	case err != nil:
		return fmt.Errorf("send %s to process %d: %w", unix.SignalName(signal), p.PID, err)
	}
	return nil
}

// Kill ends the process and waits until it has.
func (p *Process) Kill(ctx context.Context) error {
	if err := p.Signal(unix.SIGKILL); err != nil && !errors.Is(err, ErrGone) {
		return err
	}
	select {
	case <-p.done:
		return nil
	case <-ctx.Done():
		return fmt.Errorf("wait for process %d to end: %w", p.PID, context.Cause(ctx))
	}
}

// Release gives up the handle and leaves the process running. A child is still reaped.
func (p *Process) Release() {
	if !p.child {
		p.pidfd.Close()
	}
}

// Usage is what a process consumes.
type Usage struct {
	CPU time.Duration
	// PrivateBytes is anonymous memory, resident or swapped, and page tables.
	PrivateBytes int64
}

// Usage returns the process's figures, or ErrGone.
func (p *Process) Usage() (Usage, error) {
	stat, err := readStat(p.PID)
	if err != nil {
		return Usage{}, err
	}
	status, err := readProc(p.PID, "status")
	if err != nil {
		return Usage{}, err
	}
	if p.exited() {
		return Usage{}, ErrGone
	}
	usage := Usage{CPU: time.Duration(stat.cpuTicks) * tick}
	for line := range strings.Lines(status) {
		if key, value, _ := strings.Cut(line, ":"); key == "RssAnon" || key == "VmSwap" || key == "VmPTE" {
			var kib int64
			if _, err := fmt.Sscan(value, &kib); err != nil {
				return Usage{}, fmt.Errorf("read %s of process %d: %w", key, p.PID, err)
			}
			usage.PrivateBytes += kib << 10
		}
	}
	return usage, nil
}

// Stopped reports whether a signal holds the process still.
func (p *Process) Stopped() bool {
	stat, err := readStat(p.PID)
	return err == nil && stat.stopped
}

// tick is the unit of times in /proc, which Linux fixes.
const tick = 10 * time.Millisecond

type stat struct {
	stopped              bool
	parent               int
	cpuTicks, startTicks uint64
}

func readProc(pid int, name string) (string, error) {
	content, err := os.ReadFile(fmt.Sprintf("/proc/%d/%s", pid, name))
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ESRCH) {
		return "", ErrGone
	}
	return string(content), err
}

func readStat(pid int) (stat, error) {
	line, err := readProc(pid, "stat")
	if err != nil {
		return stat{}, err
	}
	return parseStat(line)
}

func parseStat(line string) (stat, error) {
	// A process chooses its own name, which may hold spaces and parentheses.
	fields := strings.Fields(line[strings.LastIndexByte(line, ')')+1:])
	if len(fields) < 20 {
		return stat{}, fmt.Errorf("too few fields in process status %q", line)
	}
	s := stat{stopped: fields[0] == "T"}
	var user, system uint64
	_, err := fmt.Sscan(strings.Join([]string{fields[1], fields[11], fields[12], fields[19]}, " "), &s.parent, &user, &system, &s.startTicks)
	s.cpuTicks = user + system
	return s, err
}

// Parent returns the number of a process's parent, or zero if that is in no visible PID namespace.
func Parent(pid int) (int, error) {
	s, err := readStat(pid)
	return s.parent, err
}

// OfUser returns the processes that run as this user.
func OfUser(uid uint32) ([]ID, error) {
	entries, err := os.ReadDir("/proc")
	if err != nil {
		return nil, err
	}
	var found []ID
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil || !ownedBy(entry.Name(), uid) {
			continue
		}
		// Asking again rules out that the number changed hands in between.
		if id, err := Identify(pid); err == nil && ownedBy(entry.Name(), uid) {
			found = append(found, id)
		}
	}
	return found, nil
}

func ownedBy(pid string, uid uint32) bool {
	var info syscall.Stat_t
	return syscall.Stat("/proc/"+pid, &info) == nil && info.Uid == uid
}
