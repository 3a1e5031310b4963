package container

import (
	"cmp"
	"errors"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

const (
	readSize = 32 << 10
	// lingerTime is how long output is awaited after an exit, while a leftover process holds it open.
	lingerTime = 2 * time.Second
	// maxPipeSize is the most that a pipe can have buffered.
	maxPipeSize = 1 << 20
	endOfText   = 0x04
)

// Stream is one of a process's two outputs.
type Stream int

// With a terminal there is only Stdout.
const (
	Stdout Stream = iota
	Stderr
)

// Output takes what a process writes. It is called concurrently for the two streams, and must not
// keep data.
type Output func(stream Stream, data []byte) error

// pipes is the agent's side of a process's standard streams.
type pipes struct {
	stdin    *os.File // nil if the process has none
	outputs  []*os.File
	terminal *os.File // both of the above, or nil
	// peer keeps the terminal's output from ending while its process has it closed for a while.
	peer *os.File
	// busy is set, by Stream, from before a read until its data has been passed on.
	busy [2]atomic.Bool
}

// descriptors is the child's side.
type descriptors []int

func (d descriptors) close() {
	for _, fd := range d {
		_ = unix.Close(fd)
	}
}

// openStdio gives the streams to owner, who could not reopen them as /dev/stdout otherwise.
func (r *Runtime) openStdio(l launch, owner int) (ours *pipes, theirs descriptors, err error) {
	ours = &pipes{}
	switch {
	case l.tty:
		theirs, err = ours.openTerminal(owner)
	case l.stdin:
		theirs, err = ours.openPipes(nil, owner)
	default:
		theirs, err = ours.openPipes(r.null, owner)
	}
	if err != nil {
		ours.close()
		theirs.close()
	}
	return ours, theirs, err
}

// openPipes makes a pipe for stdin too, unless it is given a file for that.
func (p *pipes) openPipes(stdin *os.File, owner int) (theirs descriptors, err error) {
	for stream := range 3 {
		if stream == 0 && stdin != nil {
			fd, err := unix.FcntlInt(stdin.Fd(), unix.F_DUPFD_CLOEXEC, 0)
			if err != nil {
				return theirs, err
			}
			theirs = append(theirs, fd)
			continue
		}
		var ends [2]int
		if err := unix.Pipe2(ends[:], unix.O_CLOEXEC); err != nil {
			return theirs, err
		}
		our, their := ends[0], ends[1]
		if stream == 0 {
			our, their = their, our
		}
		theirs = append(theirs, their)
		err := errors.Join(unix.SetNonblock(our, true), unix.Fchown(their, owner, -1))
		if file := os.NewFile(uintptr(our), "pipe"); stream == 0 {
			p.stdin = file
		} else {
			p.outputs = append(p.outputs, file)
		}
		if err != nil {
			return theirs, err
		}
	}
	return theirs, nil
}

func (p *pipes) openTerminal(owner int) (theirs descriptors, err error) {
	const flags = unix.O_RDWR | unix.O_NOCTTY | unix.O_CLOEXEC
	master, err := unix.Open("/dev/pts/ptmx", flags|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	p.terminal = os.NewFile(uintptr(master), "terminal")
	p.stdin, p.outputs = p.terminal, []*os.File{p.terminal}
	if err := unix.IoctlSetPointerInt(master, unix.TIOCSPTLCK, 0); err != nil {
		return nil, err
	}
	for range 4 {
		peer, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(master), unix.TIOCGPTPEER, flags)
		if errno != 0 {
			return theirs, errno
		}
		theirs = append(theirs, int(peer))
	}
	p.peer = os.NewFile(uintptr(theirs[3]), "terminal")
	return theirs[:3], unix.Fchown(theirs[0], owner, -1)
}

func (p *pipes) close() {
	// A file that is nil takes a Close too.
	for _, file := range append([]*os.File{p.stdin, p.peer}, p.outputs...) {
		_ = file.Close()
	}
}

// apply passes on one input of a user's. Input that the process no longer takes is dropped.
func (p *pipes) apply(input *podv1.StreamInput) {
	switch size := input.GetResize(); {
	case size != nil && p.terminal != nil:
		control(p.terminal, func(fd int) {
			_ = unix.IoctlSetWinsize(fd, unix.TIOCSWINSZ, &unix.Winsize{Row: uint16(size.Rows), Col: uint16(size.Columns)})
		})
	case p.stdin == nil:
	case input.GetCloseStdin() && p.terminal != nil:
		_, _ = p.terminal.Write([]byte{endOfText})
	case input.GetCloseStdin():
		_ = p.stdin.Close()
	case len(input.GetStdin()) > 0:
		_, _ = p.stdin.Write(input.GetStdin())
	}
}

// copyOutput returns once exited is closed and all that the process wrote has gone to output.
func (p *pipes) copyOutput(exited <-chan struct{}, output Output) {
	var copying sync.WaitGroup
	for i, file := range p.outputs {
		copying.Go(func() { copyStream(file, &p.busy[i], func(data []byte) error { return output(Stream(i), data) }) })
	}
	<-exited
	_ = p.peer.Close()
	for _, file := range p.outputs {
		_ = file.SetReadDeadline(time.Now().Add(lingerTime))
	}
	copying.Wait()
}

// drained reports whether copyOutput has passed on all that was written before the call.
func (p *pipes) drained() bool {
	for i, file := range p.outputs {
		unread := false
		// Unlike FIONREAD, poll also sees what is still on its way through a terminal.
		control(file, func(fd int) {
			polled := []unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}
			_, err := unix.Poll(polled, 0)
			unread = err != nil || polled[0].Revents&unix.POLLIN != 0
		})
		if unread || p.busy[i].Load() {
			return false
		}
	}
	return true
}

// read is file.Read, and leaves busy unset only while it waits for data.
func read(file *os.File, buffer []byte, busy *atomic.Bool) (n int, err error) {
	raw, err := file.SyscallConn()
	if err != nil {
		return 0, err
	}
	waitErr := raw.Read(func(fd uintptr) bool {
		busy.Store(true)
		for n, err = unix.Read(int(fd), buffer); errors.Is(err, unix.EINTR); {
			n, err = unix.Read(int(fd), buffer)
		}
		done := !errors.Is(err, unix.EAGAIN)
		busy.Store(done)
		return done
	})
	busy.Store(true)
	if err = cmp.Or(waitErr, err); err == nil && n == 0 {
		err = io.EOF
	}
	return n, err
}

func copyStream(file *os.File, busy *atomic.Bool, output func([]byte) error) {
	defer busy.Store(false)
	buffer := make([]byte, readSize)
	n, err := read(file, buffer, busy)
	for ; err == nil; n, err = read(file, buffer, busy) {
		if output(buffer[:n]) != nil {
			_ = file.Close()
		}
	}
	// The deadline may have passed while a slow reader held up what the process left in the pipe.
	for left := maxPipeSize; errors.Is(err, os.ErrDeadlineExceeded) && left > 0; left -= n {
		n = 0
		control(file, func(fd int) { n, _ = unix.Read(fd, buffer) })
		if n <= 0 || output(buffer[:n]) != nil {
			return
		}
	}
}

// control does nothing if the file is closed.
func control(file *os.File, use func(fd int)) {
	if raw, err := file.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { use(int(fd)) })
	}
}
