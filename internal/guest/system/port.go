package system

import (
	"errors"
	"io"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// OpenPort opens the VM's only virtio-serial port. Its reads wait while no host is connected.
func OpenPort() (io.ReadWriter, error) {
	// The driver learns of the port from the device, a moment after it has loaded.
	for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); time.Sleep(2 * time.Millisecond) {
		paths, _ := filepath.Glob("/dev/vport*")
		if len(paths) == 0 {
			continue
		}
		file, err := os.OpenFile(paths[0], os.O_RDWR|unix.O_NONBLOCK, 0)
		if errors.Is(err, unix.ENXIO) {
			continue
		}
		if err != nil {
			return nil, err
		}
		raw, err := file.SyscallConn()
		return &port{Writer: file, raw: raw}, err
	}
	return nil, errors.New("the VM has no virtio-serial port")
}

type port struct {
	io.Writer
	raw syscall.RawConn
}

// Read takes the end of file, which the driver reports while no host is connected, as "not yet".
// It can't mean that a session is over: news of a connection may arrive after its first bytes.
func (p *port) Read(buffer []byte) (n int, err error) {
	waitErr := p.raw.Read(func(fd uintptr) bool {
		for n, err = unix.Read(int(fd), buffer); errors.Is(err, unix.EINTR); {
			n, err = unix.Read(int(fd), buffer)
		}
		return n != 0 && !errors.Is(err, unix.EAGAIN)
	})
	return max(n, 0), errors.Join(waitErr, err)
}
