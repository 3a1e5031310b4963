package qemu

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"unicode"

	"golang.org/x/sys/unix"
	"golang.org/x/time/rate"
)

const (
	// The console's file is cut to its last consoleKeptBytes whenever it reaches twice that.
	consoleKeptBytes = 64 << 10
	consoleTailBytes = 4 << 10
	// A guest writes its console a byte at a time, so a flood would cost this process a core.
	consoleBytesPerSecond = 8 << 10
	messageBufferBytes    = 16 << 10
)

// console keeps the end of a guest's serial output. While nobody reads it, QEMU drops it.
type console struct {
	conn io.ReadWriteCloser
	// listener, if set, also gets what the guest writes.
	listener atomic.Pointer[func([]byte)]

	mu      sync.Mutex
	file    *os.File
	content []byte
}

func openConsole(dir string) (*console, error) {
	c, err := openConsoleFile(dir)
	if err != nil {
		return nil, err
	}
	if c.conn, err = dial(context.Background(), dir, consoleSocket); err != nil {
		c.file.Close()
		return nil, err
	}
	return c, nil
}

func openConsoleFile(dir string) (*console, error) {
	file, err := os.OpenFile(filepath.Join(dir, consoleFile), os.O_RDWR|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	content, err := io.ReadAll(io.LimitReader(file, 2*consoleKeptBytes))
	if err != nil {
		file.Close()
		return nil, err
	}
	return &console{file: file, content: content}, nil
}

// drain copies until the connection ends. Once hurry ends it no longer paces itself.
func (c *console) drain(hurry context.Context) {
	pace := rate.NewLimiter(consoleBytesPerSecond, 2*consoleKeptBytes)
	buffer := make([]byte, 4096)
	for {
		n, err := c.conn.Read(buffer)
		c.append(buffer[:n])
		if listener := c.listener.Load(); listener != nil && n > 0 {
			(*listener)(buffer[:n])
		}
		if err != nil {
			return
		}
		_ = pace.WaitN(hurry, n)
	}
}

// append ignores errors of the file: a full disk must not hold up a guest.
func (c *console) append(output []byte) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.content = append(c.content, output...)
	if len(c.content) >= 2*consoleKeptBytes {
		c.content = slices.Clone(c.content[len(c.content)-consoleKeptBytes:])
		output = c.content
		_ = c.file.Truncate(0)
	}
	_, _ = c.file.Write(output)
}

// tail returns the last lines, without anything that a terminal would act on.
func (c *console) tail() string {
	c.mu.Lock()
	defer c.mu.Unlock()
	tail := c.content
	if len(tail) > consoleTailBytes {
		tail = tail[len(tail)-consoleTailBytes:]
		if _, whole, ok := bytes.Cut(tail, []byte("\n")); ok && len(whole) > 0 {
			tail = whole
		}
	}
	return strings.TrimSpace(strings.Map(func(r rune) rune {
		if r != unicode.ReplacementChar && (r == '\n' || r == '\t' || unicode.IsPrint(r)) {
			return r
		}
		return -1
	}, string(tail)))
}

func (c *console) close() {
	c.conn.Close()
	c.file.Close()
}

// newMessageBuffer returns a file for QEMU's own output. It needs no reader, and cannot grow,
// however many complaints a guest provokes.
func newMessageBuffer() (*os.File, error) {
	file, err := newMemoryFile("qemu-messages", messageBufferBytes)
	if err != nil {
		return nil, err
	}
	if _, err := unix.FcntlInt(file.Fd(), unix.F_ADD_SEALS, unix.F_SEAL_GROW|unix.F_SEAL_SHRINK|unix.F_SEAL_SEAL); err != nil {
		file.Close()
		return nil, os.NewSyscallError("fcntl", err)
	}
	return file, nil
}

func readMessages(buffer *os.File) []byte {
	content := make([]byte, messageBufferBytes)
	n, _ := buffer.ReadAt(content, 0)
	return bytes.TrimRight(content[:n], "\x00")
}

func newMemoryFile(name string, size int64) (*os.File, error) {
	fd, err := unix.MemfdCreate(name, unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, os.NewSyscallError("memfd_create", err)
	}
	file := os.NewFile(uintptr(fd), name)
	if err := file.Truncate(size); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

// silentConsole has no guest to read and no file to write.
func silentConsole() *console {
	ours, theirs := net.Pipe()
	theirs.Close()
	return &console{conn: ours}
}

// ListenToConsole has listen called with all that the guest writes from now on. It must not keep that.
func (vm *VM) ListenToConsole(listen func([]byte)) { vm.console.listener.Store(&listen) }

// TypeOnConsole blocks while the guest takes no input, or until the handle is given up.
func (vm *VM) TypeOnConsole(keys []byte) error {
	_, err := vm.console.conn.Write(keys)
	return err
}
