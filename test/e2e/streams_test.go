//go:build e2e

package e2e

import (
	"crypto/sha256"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"syscall"
	"testing"
	"testing/fstest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/vmpool/vmpool/internal/devcluster"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

// liveKubectl is a kubectl that runs while the test reads its output.
type liveKubectl struct {
	env *harness.Env
	cmd *exec.Cmd

	mu     sync.Mutex
	output strings.Builder
}

func startKubectl(e *harness.Env, stdin io.Reader, args ...string) *liveKubectl {
	k := &liveKubectl{env: e, cmd: e.KubectlCommand(args...)}
	k.cmd.Stdin, k.cmd.Stdout, k.cmd.Stderr, k.cmd.WaitDelay = stdin, k, k, time.Second
	require.NoError(e.T, k.cmd.Start())
	limit := time.AfterFunc(2*harness.Patience, func() { _ = k.cmd.Process.Kill() })
	e.T.Cleanup(func() {
		limit.Stop()
		k.kill()
	})
	return k
}

func (k *liveKubectl) kill() {
	_ = k.cmd.Process.Kill()
	_ = k.cmd.Wait()
}

func (k *liveKubectl) Write(text []byte) (int, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.output.Write(text)
}

func (k *liveKubectl) String() string {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.output.String()
}

// await returns the groups of the first match in the output.
func (k *liveKubectl) await(pattern string) (match []string) {
	k.env.T.Helper()
	k.env.Eventually("kubectl to print "+pattern, func() error {
		if match = regexp.MustCompile(pattern).FindStringSubmatch(k.String()); match == nil {
			return fmt.Errorf("it has printed %q", k)
		}
		return nil
	})
	return match
}

// typed returns an input that has one line and then stays open, since its end would detach.
// Each call of again adds the line once more.
func typed(t *testing.T, line string) (_ io.Reader, again func()) {
	input, typing, err := os.Pipe()
	require.NoError(t, err)
	t.Cleanup(func() { _, _ = input.Close(), typing.Close() })
	again = func() {
		_, err := fmt.Fprintln(typing, line)
		require.NoError(t, err)
	}
	again()
	return input, again
}

// openTerminal returns the user's side of a new pseudo-terminal, and the program's.
func openTerminal(t *testing.T) (user, program *os.File) {
	user, err := os.OpenFile("/dev/ptmx", os.O_RDWR|syscall.O_NOCTTY, 0)
	require.NoError(t, err)
	require.NoError(t, unix.IoctlSetPointerInt(int(user.Fd()), unix.TIOCSPTLCK, 0))
	number, err := unix.IoctlGetInt(int(user.Fd()), unix.TIOCGPTN)
	require.NoError(t, err)
	program, err = os.OpenFile(fmt.Sprint("/dev/pts/", number), os.O_RDWR|syscall.O_NOCTTY, 0)
	require.NoError(t, err)
	t.Cleanup(func() { _, _ = user.Close(), program.Close() })
	return user, program
}

func TestStreams(t *testing.T) {
	t.Parallel()
	// Both mostly wait, so they share one turn.
	var running sync.WaitGroup
	running.Go(func() { t.Run("stock", func(t *testing.T) { testStreams(t, true) }) })
	running.Go(func() { t.Run("pool", func(t *testing.T) { testStreams(t, false) }) })
	running.Wait()
}

func testStreams(t *testing.T, stock bool) {
	shared := harness.Plain(t)
	pod := harness.Pod("streams", `mkdir /www; echo served >/www/index.html; httpd -p 127.0.0.1:8080 -h /www
		nc -ll -p 9000 -e sha256sum & trap 'exit 0' TERM; while read -r line; do echo "heard $line"; done`)
	pod.Spec.Containers[0].Stdin, pod.Spec.TerminationGracePeriodSeconds = true, new(int64(1))
	if stock {
		pod = harness.OnRealNode(harness.Untargeted(pod))
	}
	shared.Start(pod)

	// It outlasts the 30 seconds after which streaming libraries tend to give up, beside the others.
	idle := startKubectl(shared, nil, "exec", "streams", "--", "sh", "-c", "sleep 35; echo awake")

	t.Run("exec ends stdin and returns the exit code", func(t *testing.T) {
		for _, websockets := range []string{"true", "false"} {
			cmd := shared.KubectlCommand("exec", "-i", "streams", "--", "sh", "-c", "wc -c; echo oops >&2; exit 42")
			cmd.Stdin, cmd.Env = strings.NewReader(strings.Repeat("x", 1<<20)), append(cmd.Env, "KUBECTL_REMOTE_COMMAND_WEBSOCKETS="+websockets)
			result := harness.Try(cmd)
			assert.Equal(t, 42, result.ExitCode)
			assert.Equal(t, "1048576\n", result.Stdout)
			assert.Contains(t, result.Stderr, "oops\n")
		}
		assert.ErrorContains(t, shared.TryKubectl("exec", "streams", "--", "no-such-command").Err, "not found")
	})

	t.Run("exec follows the terminal's size", func(t *testing.T) {
		user, program := openTerminal(t)
		resize := func(rows, columns uint16) {
			require.NoError(t, unix.IoctlSetWinsize(int(user.Fd()), unix.TIOCSWINSZ, &unix.Winsize{Row: rows, Col: columns}))
		}
		resize(30, 100)
		k := &liveKubectl{env: shared.For(t), cmd: shared.KubectlCommand("exec", "-it", "streams", "--", "sh", "-c", "until read -r -t 1; do stty size; done")}
		k.cmd.Stdin, k.cmd.Stdout, k.cmd.Stderr = program, program, program
		k.cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Setctty: true}
		require.NoError(t, k.cmd.Start())
		defer k.kill()
		go func() { _, _ = io.Copy(k, user) }()
		k.await("30 100")
		resize(50, 132)
		k.await("50 132")
	})

	t.Run("attach reaches the container, which outlives it", func(t *testing.T) {
		for _, word := range []string{"one", "two"} {
			input, again := typed(t, word)
			k := startKubectl(shared.For(t), input, "attach", "-i", "streams")
			shared.For(t).Eventually("the container to answer "+word, func() error {
				if strings.Contains(k.String(), "heard "+word) {
					return nil
				}
				// containerd connects the input before the output, so it can lose a quick answer.
				if stock {
					again()
				}
				return fmt.Errorf("kubectl has printed %q", k)
			})
			k.kill()
		}
		shared.For(t).WaitLog("streams", "heard one\nheard two\n")
	})

	t.Run("port-forward reaches the pod's loopback", func(t *testing.T) {
		k := startKubectl(shared.For(t), nil, "port-forward", "--address=127.0.0.1", "streams", ":8080", ":9000", ":1")
		exchange := func(port, request string) string {
			conn, err := net.Dial("tcp", k.await(`from (\S+) -> ` + port + `\n`)[1])
			require.NoError(t, err)
			defer conn.Close()
			require.NoError(t, conn.SetDeadline(time.Now().Add(harness.Patience)))
			_, err = io.WriteString(conn, request)
			require.NoError(t, err)
			if port == "9000" {
				require.NoError(t, conn.(*net.TCPConn).CloseWrite())
			}
			answer, _ := io.ReadAll(conn)
			return string(answer)
		}
		for range 3 {
			assert.Contains(t, exchange("8080", "GET / HTTP/1.0\r\n\r\n"), "served")
		}
		// containerd cuts a connection one second after half of it is closed.
		if large := strings.Repeat("0123456789", 200_000); !stock {
			assert.Contains(t, exchange("9000", large), fmt.Sprintf("%x", sha256.Sum256([]byte(large))))
		}
		assert.Empty(t, exchange("1", ""))
		k.await("connection refused")
	})

	t.Run("cp carries a tree there and back", func(t *testing.T) {
		e, sent, received := shared.For(t), t.TempDir(), filepath.Join(t.TempDir(), "tree")
		require.NoError(t, os.CopyFS(sent, fstest.MapFS{"a b/script": {Data: []byte("echo ran"), Mode: 0o755}}))
		e.Kubectl("cp", sent, "streams:/tree")
		assert.Equal(t, "ran", e.Exec("streams", "'/tree/a b/script'"))
		e.Kubectl("cp", "streams:/tree", received)
		content, err := os.ReadFile(filepath.Join(received, "a b/script"))
		require.NoError(t, err)
		assert.Equal(t, "echo ran", string(content))
	})

	t.Run("debug adds a container that sees its target", func(t *testing.T) {
		input, _ := typed(t, "cat /proc/1/root/www/index.html; exit")
		k := startKubectl(shared.For(t), input,
			"debug", "-i", "streams", "--image="+devcluster.BusyboxImage, "--target=main", "--container=debugger", "--profile=general", "--", "sh")
		require.NoError(t, k.cmd.Wait(), k.String())
		if !stock {
			assert.Contains(t, k.String(), "served")
		}
		awaitOutput(shared.For(t), "served", "logs", "streams", "--container=debugger")
	})

	require.NoError(t, idle.cmd.Wait(), idle.String())
	assert.Equal(t, "awake\n", idle.String())
}

func TestCopy200MBEachWay(t *testing.T) {
	t.Parallel()
	e := harness.Plain(t)
	e.Create(harness.Pod("copy", harness.Idle))
	content := make([]byte, 200_000_000)
	_, err := rand.NewChaCha8([32]byte{}).Read(content)
	require.NoError(t, err)
	sent, received := filepath.Join(t.TempDir(), "sent"), filepath.Join(t.TempDir(), "received")
	require.NoError(t, os.WriteFile(sent, content, 0o600))
	e.WaitReady("copy")

	began := time.Now()
	e.Kubectl("cp", sent, "copy:/data")
	between := time.Now()
	e.Kubectl("cp", "copy:/data", received)
	t.Logf("in: %s, out: %s", between.Sub(began), time.Since(between))

	returned, err := os.ReadFile(received)
	require.NoError(t, err)
	require.Equal(t, len(content), len(returned))
	assert.Equal(t, sha256.Sum256(content), sha256.Sum256(returned))
}
