package supervisor

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/vmpool/vmpool/internal/devcluster/sandbox"
)

const (
	restartDelay = time.Second
	// longestHold brings a service back even if whoever held it has died.
	longestHold = 2 * time.Minute
)

type service struct {
	Service
	handle  sandbox.Handle
	logPath string
	off     chan struct{} // closed when the machine goes off

	mu       sync.Mutex
	process  *os.Process
	ended    chan struct{} // closed when process ends
	released chan struct{} // not nil while the service is held
	failures int
	ailment  ailment
	// parked is set while a run is due, and only the ailment holds it back.
	parked bool
	// struck is set if the present run was told to end, which is no failure.
	struck bool
}

// An ailment is what the faults in force do to a service.
type ailment struct {
	down bool
	// lifetime, if not zero, is the longest that a run may last.
	lifetime time.Duration
}

// afflict puts an ailment in the place of the last one.
func (s *service) afflict(next ailment) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if next == s.ailment {
		return
	}
	s.ailment = next
	if next != (ailment{}) {
		_ = s.strike(syscall.SIGKILL) // It may have ended just now.
	}
	if s.parked && !next.down {
		s.parked = false
		go s.start()
	}
}

// strike signals the present run, if there is one. The caller holds the lock.
func (s *service) strike(signal syscall.Signal) error {
	if s.process == nil {
		return nil
	}
	s.struck = true
	return s.process.Signal(signal)
}

// strikeIf signals the present run if it has that process ID.
func (s *service) strikeIf(pid int, signal syscall.Signal) (found bool, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.process == nil || s.process.Pid != pid {
		return false, nil
	}
	return true, s.strike(signal)
}

// shorten kills the present run in the second half of its lifetime, unless that is healed first.
func (s *service) shorten() {
	process, half := s.process, s.ailment.lifetime/2
	time.AfterFunc(half+rand.N(half+1), func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.process == process && s.ailment.lifetime > 0 {
			_ = s.strike(syscall.SIGKILL) // It may have ended just now.
		}
	})
}

func (s *service) run() Run {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.process == nil {
		return Run{Failures: s.failures}
	}
	return Run{PID: s.process.Pid, Failures: s.failures}
}

func (s *service) replace(spec Service) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.Args, s.Env = spec.Args, spec.Env
}

// start begins one run, and arranges for the next.
func (s *service) start() {
	s.mu.Lock()
	defer s.mu.Unlock()
	select {
	case <-s.off:
		return
	default:
	}
	s.released, s.struck = nil, false
	if s.parked = s.ailment.down; s.parked {
		return
	}
	exited, err := s.spawn()
	if err != nil {
		fmt.Fprintf(os.Stderr, "start %s: %v\n", s.Name, err)
		s.failures++
		time.AfterFunc(restartDelay, s.start)
		return
	}
	s.ended = make(chan struct{})
	if s.ailment.lifetime > 0 {
		s.shorten()
	}
	go func() {
		<-exited //nolint:errcheck // A service starts again however it ended.
		s.mu.Lock()
		s.process = nil
		close(s.ended)
		released, delay := s.released, longestHold
		if released == nil {
			delay = restartDelay
			if !s.struck {
				s.failures++
			}
		}
		s.mu.Unlock()
		select {
		case <-released:
		case <-s.off:
		case <-time.After(delay):
		}
		s.start()
	}()
}

func (s *service) spawn() (<-chan error, error) {
	log, err := os.OpenFile(s.logPath, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
	if err != nil {
		return nil, err
	}
	defer log.Close()
	cmd := s.handle.Command(s.Args...)
	cmd.Env, cmd.Stdout, cmd.Stderr = s.Env, log, log
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	exited, err := s.handle.Start(cmd)
	s.process = cmd.Process
	return exited, err
}

// stop signals the service and waits for its end. It stays down until release.
func (s *service) stop(signal syscall.Signal) error {
	s.mu.Lock()
	process, ended := s.process, s.ended
	if process != nil && s.released == nil {
		s.released = make(chan struct{})
	}
	s.mu.Unlock()
	if process == nil {
		return nil
	}
	// A frozen process acts on no signal but SIGKILL until it goes on.
	for _, signal := range []syscall.Signal{signal, syscall.SIGCONT} {
		if err := process.Signal(signal); err != nil && !errors.Is(err, os.ErrProcessDone) {
			return err
		}
	}
	select {
	case <-ended:
		return nil
	case <-time.After(time.Minute):
		return fmt.Errorf("%s is still running a minute after the signal %q", s.Name, signal)
	}
}

func (s *service) release() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.released == nil {
		return
	}
	select {
	case <-s.released:
	default:
		close(s.released)
	}
}
