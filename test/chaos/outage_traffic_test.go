//go:build chaos

package chaos

import (
	"bufio"
	"context"
	"fmt"
	"net"
	"strings"
	"sync"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/vmpool/vmpool/internal/devcluster"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

const (
	echoPort = 8080
	// heldLine is echoed on one connection that is never made again.
	heldLine = "held"
	// longestQuiet allows for a round of calls by emulated guests on a busy machine. A pause of a VM is
	// looked for on its host.
	longestQuiet = time.Minute
)

func echoPod(name, pool string) *corev1.Pod {
	return harness.OnPool(harness.Pod(name, fmt.Sprintf("nc -ll -p %d -e cat & %s", echoPort, harness.Idle)), pool)
}

// echoes is what a caller has reported of its calls to other pods, on a path that no fault touches.
type echoes struct {
	mu    sync.Mutex
	lines []string
	heard map[string][]time.Time
	lost  []string
}

// startCaller runs a pod that calls each address in turn, and also keeps a connection to the first.
func startCaller(e *harness.Env, pool string, addresses []string) (*corev1.Pod, *echoes) {
	var listener net.Listener
	require.NoError(e.T, e.InNetwork(e.T.Context(), devcluster.ControlPlane, func() (err error) {
		listener, err = net.Listen("tcp", devcluster.OutOfBandAddress+":0")
		return err
	}))
	e.T.Cleanup(func() { _ = listener.Close() })
	c := &echoes{lines: append([]string{heldLine}, addresses...), heard: map[string][]time.Time{}}
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			context.AfterFunc(e.T.Context(), func() { _ = conn.Close() })
			go func() {
				for lines := bufio.NewScanner(conn); lines.Scan(); {
					c.note(lines.Text())
				}
			}()
		}
	}()
	script := fmt.Sprintf(`
call() { echo $1 | nc -w 20 $1 %[1]d | grep . || echo lost $1; }
for address in %[2]s; do until [ "$(call $address)" = $address ]; do sleep 1; done; done
{
  while sleep 3; do echo %[3]s; done | nc %[4]s %[1]d &
  while :; do for address in %[2]s; do call $address; sleep 1; done; done
} | nc %[5]s %[6]d`,
		echoPort, strings.Join(addresses, " "), heldLine, addresses[0], devcluster.OutOfBandAddress, listener.Addr().(*net.TCPAddr).Port)
	pod := e.Start(harness.OnPool(harness.Pod("caller", script), pool))
	c.awaitRound(e)
	return pod, c
}

func (c *echoes) note(line string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if strings.HasPrefix(line, "lost") {
		c.lost = append(c.lost, time.Now().Format(time.TimeOnly)+" "+line)
	} else {
		c.heard[line] = append(c.heard[line], time.Now())
	}
}

// awaitRound returns once every echo has come back again.
func (c *echoes) awaitRound(e *harness.Env) {
	since := time.Now()
	e.Eventually("a round of echoes", func() error {
		c.mu.Lock()
		defer c.mu.Unlock()
		for _, line := range c.lines {
			if times := c.heard[line]; len(times) == 0 || times[len(times)-1].Before(since) {
				return fmt.Errorf("none has come from %s; the losses are %q", line, c.lost)
			}
		}
		return nil
	})
}

func (c *echoes) assertUnbroken(e *harness.Env) {
	c.awaitRound(e)
	c.mu.Lock()
	defer c.mu.Unlock()
	count := 0
	for line, times := range c.heard {
		count += len(times)
		for i := 1; i < len(times); i++ {
			assert.Less(e.T, times[i].Sub(times[i-1]), longestQuiet, "the wait for an echo from %s, until %v", line, times[i])
		}
	}
	assert.Empty(e.T, c.lost)
	e.T.Logf("%d echoes came back, and %d were lost", count, len(c.lost))
}
