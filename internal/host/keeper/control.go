package keeper

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"time"

	"github.com/vmpool/vmpool/internal/qemu/process"
)

// hostd asks its keeper over a socket in the state directory: one line of JSON each way. Fields are
// only ever added, since the two may be of different builds.

const (
	controlSocket  = "control.sock"
	controlTimeout = 400 * time.Millisecond
)

type question struct {
	// Admit is the process of a new VM, which the keeper takes hold of before it answers.
	Admit int `json:"admit,omitempty"`
	// Recheck says that something else may have stopped the VMs, which run on if the lease lets them.
	Recheck bool `json:"recheck,omitempty"`
}

type answer struct {
	Process process.ID `json:"process"`
	Orders  orders     `json:"orders"`
	Fenced  bool       `json:"fenced"`
	Paused  bool       `json:"paused"`
	// Left is how long the lease still lasts.
	Left time.Duration `json:"left"`
	VMs  int           `json:"vms"`
	// Problem keeps the keeper from part of its work.
	Problem string `json:"problem,omitempty"`
	// Refusal says why the VM in the question may not run.
	Refusal string `json:"refusal,omitempty"`
}

// answer returns false once the keeper has retired.
func (k *keeper) answer(q question) (a answer, ok bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if q.Recheck && k.mode != modeRetired {
		k.mode = modeUnknown
		k.enforce()
	}
	if q.Admit != 0 {
		if err := k.vms.Add(q.Admit); err != nil {
			a.Refusal = err.Error()
		}
		k.enforce()
	}
	a.Fenced, a.Paused, a.VMs = k.record.fenced(), k.mode == modePaused, k.vms.Count()
	if k.mode == modeLeased {
		a.Left = max(k.record.Deadline.SinceBoot-k.now(), 0)
	}
	switch {
	case k.listenErr != nil:
		a.Problem = fmt.Sprintf("check address and keeper-port: %v", k.listenErr)
	case k.storeErr != nil:
		a.Problem = fmt.Sprintf("the keeper cannot write its record: %v", k.storeErr)
	case k.vmsErr != nil:
		a.Problem = fmt.Sprintf("the keeper has no hold on a VM: %v", k.vmsErr)
	case k.record.Lost:
		a.Problem = "the keeper's record is corrupt, so the VMs are paused until the leader renews the lease"
	}
	return a, k.mode != modeRetired
}

// withSocket names the socket through a descriptor of its directory, because an address holds only
// 107 bytes.
func (l layout) withSocket(use func(*net.UnixAddr) error) error {
	dir, err := os.Open(string(l))
	if err != nil {
		return err
	}
	defer dir.Close()
	return use(&net.UnixAddr{Net: "unix", Name: fmt.Sprintf("/proc/self/fd/%d/%s", dir.Fd(), controlSocket)})
}

func (l layout) listen() (listener *net.UnixListener, err error) {
	if err := unlessMissing(os.Remove(l.file(controlSocket))); err != nil {
		return nil, err
	}
	err = l.withSocket(func(address *net.UnixAddr) error {
		if listener, err = net.ListenUnix("unix", address); err == nil {
			listener.SetUnlinkOnClose(false)
		}
		return err
	})
	return listener, err
}

func (k *keeper) serveControl(ctx context.Context, listener net.Listener, self process.ID, given orders) {
	defer context.AfterFunc(ctx, func() { _ = listener.Close() })()
	for ctx.Err() == nil {
		conn, err := listener.Accept()
		if err != nil {
			time.Sleep(10 * time.Millisecond)
			continue
		}
		go func() {
			defer conn.Close()
			var q question
			if conn.SetDeadline(time.Now().Add(10*controlTimeout)) != nil || json.NewDecoder(io.LimitReader(conn, 4<<10)).Decode(&q) != nil {
				return
			}
			k.noteWanted()
			if a, ok := k.answer(q); ok {
				a.Process, a.Orders = self, given
				_ = json.NewEncoder(conn).Encode(a)
			}
		}()
	}
}

func (l layout) ask(q question) (a answer, err error) {
	err = l.withSocket(func(address *net.UnixAddr) error {
		conn, err := net.DialUnix("unix", nil, address)
		if err != nil {
			return err
		}
		defer conn.Close()
		if err := errors.Join(conn.SetDeadline(time.Now().Add(controlTimeout)), json.NewEncoder(conn).Encode(q)); err != nil {
			return err
		}
		return json.NewDecoder(conn).Decode(&a)
	})
	return a, err
}

func unlessMissing(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}
