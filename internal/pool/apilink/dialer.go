package apilink

import (
	"context"
	"errors"
	"net"
	"slices"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	dialTimeout = 5 * time.Second
	// silenceLimit ends a connection whose peer's kernel acknowledges nothing. A server that is only slow does.
	silenceLimit = 6 * time.Second
	keepAlive    = 2 * time.Second

	// ackPatience is longer than a healthy peer delays an acknowledgement.
	ackPatience = 250 * time.Millisecond
	ackPoll     = 2 * time.Millisecond
)

// Dialer opens connections to the API server, and can take back what they have not delivered.
// The zero value is ready to use.
type Dialer struct {
	mu    sync.Mutex
	conns []*net.TCPConn
}

var tcp = net.Dialer{
	Timeout:         dialTimeout,
	KeepAliveConfig: net.KeepAliveConfig{Enable: true, Idle: keepAlive, Interval: keepAlive},
	Control: func(_, _ string, conn syscall.RawConn) error {
		var err error
		controlErr := conn.Control(func(fd uintptr) {
			err = errors.Join(
				unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(silenceLimit.Milliseconds())),
				// Without this the kernel goes on sending after a close, or the death of the process.
				unix.SetsockoptLinger(int(fd), unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1}),
			)
		})
		return errors.Join(controlErr, err)
	},
}

func (d *Dialer) dial(ctx context.Context, network, address string) (net.Conn, error) {
	conn, err := tcp.DialContext(ctx, network, address)
	if conn, ok := conn.(*net.TCPConn); ok {
		d.mu.Lock()
		defer d.mu.Unlock()
		d.conns = append(slices.DeleteFunc(d.conns, func(old *net.TCPConn) bool {
			_, open := undelivered(old)
			return !open
		}), conn)
	}
	return conn, err
}

// DropUndelivered resets each connection whose peer does not acknowledge what it has been sent.
// Otherwise a request that its caller has given up would arrive when the partition heals.
func (d *Dialer) DropUndelivered() {
	d.mu.Lock()
	stalled := slices.Clone(d.conns)
	d.mu.Unlock()
	for deadline := time.Now().Add(ackPatience); ; time.Sleep(ackPoll) {
		stalled = slices.DeleteFunc(stalled, func(conn *net.TCPConn) bool {
			bytes, _ := undelivered(conn)
			return bytes == 0
		})
		if len(stalled) == 0 || time.Now().After(deadline) {
			break
		}
	}
	for _, conn := range stalled {
		_ = conn.Close() // It fails only if it is closed already.
	}
}

func undelivered(conn *net.TCPConn) (bytes int, open bool) {
	raw, err := conn.SyscallConn()
	if err == nil {
		err = raw.Control(func(fd uintptr) { bytes, _ = unix.IoctlGetInt(int(fd), unix.SIOCOUTQ) })
	}
	return bytes, err == nil
}
