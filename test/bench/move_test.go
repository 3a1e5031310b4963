//go:build e2e

package bench

import (
	"fmt"
	"io"
	"net"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

const (
	moves = 20
	// All but slowMoves must stall a client for less than maxStall, half of TCP's shortest timeout.
	maxStall  = 100 * time.Millisecond
	slowMoves = 1
	echoGap   = 5 * time.Millisecond
)

// echoClient keeps the longest time that an echo has taken.
type echoClient struct {
	longest, echoes atomic.Int64
	failure         atomic.Pointer[error]
}

func (c *echoClient) run(conn net.Conn) {
	for message := []byte{0}; ; time.Sleep(echoGap) {
		began := time.Now()
		_ = conn.SetDeadline(began.Add(harness.Patience))
		_, err := conn.Write(message)
		if err == nil {
			_, err = io.ReadFull(conn, message)
		}
		if err != nil {
			c.failure.Store(&err)
			return
		}
		if took := int64(time.Since(began)); took > c.longest.Load() {
			c.longest.Store(took)
		}
		c.echoes.Add(1)
	}
}

// take returns the longest echo since the last call, once some more have come back.
func (c *echoClient) take(e *harness.Env) time.Duration {
	enough := c.echoes.Load() + 50
	e.Eventually("more echoes", func() error {
		if failure := c.failure.Load(); failure != nil {
			require.NoError(e.T, *failure)
		}
		if missing := enough - c.echoes.Load(); missing > 0 {
			return fmt.Errorf("%d are missing", missing)
		}
		return nil
	})
	return time.Duration(c.longest.Swap(0)).Round(100 * time.Microsecond)
}

// The pod goes back and forth between two hosts. Its client is on a third, and so depends on the
// source's forwarding until its own routes change.
func TestMovingAnIdlePod(t *testing.T) {
	e := harness.Private(t, "--hosts=0", "--controllers=1")
	hosts := e.Hosts(harness.DefaultPool, 3)
	pod := idlePod("echo", harness.DefaultPool, hosts[0])
	pod.Spec.Containers[0].Command = harness.Pod("", "nc -ll -p 8080 -e cat & "+harness.Idle).Spec.Containers[0].Command
	address := e.Start(pod).Status.PodIP + ":8080"
	var conn net.Conn
	e.Eventually("the echo server", func() (err error) {
		conn, err = e.Dial(t.Context(), hosts[2], "tcp", address)
		return err
	})
	defer conn.Close()
	var client echoClient
	go client.run(conn)
	client.take(e)
	t.Logf("longest echo at rest: %v", client.take(e))

	var stalls, durations []time.Duration
	for move := range moves {
		source, target, began := e.GetPod(pod.Name), hosts[(move+1)%2], time.Now()
		e.Move(pod.Name, target)
		durations = append(durations, time.Since(began).Round(time.Millisecond))
		e.Eventually("the source to let go", func() error {
			if process := e.VMProcess(source); process != "" {
				return fmt.Errorf("its QEMU is still process %s", process)
			}
			return nil
		})
		stalls = append(stalls, client.take(e))
		t.Logf("stall %v: %s", stalls[move], harness.Condition(e.GetPod(pod.Name), api.ConditionMoving).Message)
	}

	t.Logf("move:          median %v of %v", median(durations), durations)
	t.Logf("longest stall: median %v of %v", median(stalls), stalls)
	assert.Less(t, slices.Sorted(slices.Values(stalls))[moves-1-slowMoves], maxStall)
	assert.Zero(t, e.GetPod(pod.Name).Status.ContainerStatuses[0].RestartCount)
}
