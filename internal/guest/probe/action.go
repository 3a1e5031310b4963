// Package probe runs a container's probes and lifecycle hooks.
package probe

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"strconv"
	"strings"
	"time"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/guest/podclock"
)

// Target is a container to act on.
type Target struct {
	// Address returns the pod's, which changes in a fork.
	Address func() string
	Clock   *podclock.Clock
	// Exec starts a command in the container. Its wait kills the command if ctx ends.
	Exec func(command []string) (wait func(ctx context.Context) (code int32, output string, err error), err error)
	// Dial, if not nil, makes every connection.
	Dial func(ctx context.Context, network, address string) (net.Conn, error)
	// Ping is what a probe without an action does.
	Ping func(timeout time.Duration) error
}

func (t Target) dial(ctx context.Context, network, address string) (net.Conn, error) {
	if t.Dial != nil {
		return t.Dial(ctx, network, address)
	}
	return new(net.Dialer).DialContext(ctx, network, address)
}

// Verdict is the outcome of one probe.
type Verdict int

// An Errored probe could not be tried, and counts neither way.
const (
	Passed Verdict = iota
	Failed
	Errored
)

// Result is a verdict with its detail. Detail on a probe that passed is a warning.
type Result struct {
	Verdict Verdict
	Detail  string
}

func failed(format string, args ...any) Result {
	return Result{Verdict: Failed, Detail: fmt.Sprintf(format, args...)}
}

var errUnknownAction = errors.New("the guest agent does not know this kind of action")

// Check probes once.
func (t Target) Check(ctx context.Context, action *podv1.Action, timeout time.Duration) Result {
	if exec := action.GetExec(); exec != nil {
		return t.checkCommand(ctx, exec.Command, timeout)
	}
	if action == nil && t.Ping != nil {
		if err := t.Ping(timeout); err != nil {
			return failed("%v", err)
		}
		return Result{}
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	switch kind := action.GetKind().(type) {
	case *podv1.Action_Http:
		return t.checkHTTP(ctx, kind.Http)
	case *podv1.Action_Grpc:
		return t.checkGRPC(ctx, kind.Grpc, timeout)
	case *podv1.Action_Tcp:
		conn, err := t.dial(ctx, "tcp", t.endpoint(kind.Tcp.Host, kind.Tcp.Port))
		if err != nil {
			return failed("%v", err)
		}
		_ = conn.Close()
		return Result{}
	case *podv1.Action_Invalid:
		return Result{Verdict: Errored, Detail: kind.Invalid}
	}
	return Result{Verdict: Errored, Detail: errUnknownAction.Error()}
}

func (t Target) checkCommand(ctx context.Context, command []string, timeout time.Duration) Result {
	wait, err := t.Exec(command)
	if err != nil {
		return Result{Verdict: Errored, Detail: err.Error()}
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	switch code, output, err := wait(ctx); {
	case err != nil:
		return failed("command timed out: %q timed out after %s", strings.Join(command, " "), timeout)
	case code != 0:
		return failed("%s", output)
	}
	return Result{}
}

// RunHook runs a postStart or preStop hook, for as long as ctx lasts.
func (t Target) RunHook(ctx context.Context, action *podv1.Action) error {
	if err := t.Clock.Await(ctx); err != nil {
		return err
	}
	switch kind := action.GetKind().(type) {
	case *podv1.Action_Exec_:
		wait, err := t.Exec(kind.Exec.Command)
		if err != nil {
			return err
		}
		code, _, err := wait(ctx)
		if err == nil && code != 0 {
			return fmt.Errorf("the command exited with %d", code)
		}
		return err
	case *podv1.Action_Http:
		began := time.Now()
		err := t.callHook(ctx, kind.Http)
		if err != nil && !t.Clock.RanSince(began) {
			return t.RunHook(ctx, action) // a fork resets the connection
		}
		return err
	case *podv1.Action_Sleep:
		return t.Clock.Sleep(ctx, kind.Sleep.AsDuration())
	case *podv1.Action_Invalid:
		return errors.New(kind.Invalid)
	}
	return errUnknownAction
}

func (t Target) endpoint(host string, port uint32) string {
	return net.JoinHostPort(cmp.Or(host, t.Address()), strconv.Itoa(int(port)))
}
