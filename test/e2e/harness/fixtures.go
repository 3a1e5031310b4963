// Package harness runs end-to-end tests against dev clusters, through the real kubectl.
//
// A cluster starts when a test first asks for it, and all tests of a process share it. A test that only
// runs pods may call t.Parallel. One that disturbs hosts or controllers must not, and must put them right.
//
// Even an idle cluster takes much of a small machine, so asking for one kind ends the other. Tests
// of the Helm cluster therefore stand in files named helm_*, which run in a row, and are not parallel.
package harness

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/vmpool/vmpool/internal/devcluster"
)

// The pools of the shared clusters.
const (
	DefaultPool = "default"
	SecondPool  = "second"
)

// existingVariable names the directory of a cluster that is already up. Tests use it in place of the
// shared cluster of its kind, with or without --helm, and leave it running.
const existingVariable = "VMPOOL_E2E_CLUSTER"

// fixture is the shared cluster, of the kind that was last asked for.
type fixture struct {
	mu      sync.Mutex
	helm    bool
	cluster *devcluster.Cluster
	// borrowed is set for a cluster that the tests did not start.
	borrowed bool
	err      error
}

var (
	shared fixture
	// toJanitor takes the directory of each cluster that the tests start.
	toJanitor io.Writer
)

// Plain gives a test a namespace in the cluster of
// `devcluster up --pools default,second --hosts 2 --audit-log --real-node`.
// A parallel test calls it after t.Parallel, since other tests replace the cluster meanwhile.
func Plain(t *testing.T) *Env { return shared.env(t, false) }

// Helm gives a test a namespace in the cluster of `devcluster up --pools default,second --hosts 2 --audit-log --helm`.
func Helm(t *testing.T) *Env { return shared.env(t, true) }

func (f *fixture) env(t *testing.T, helm bool) *Env {
	t.Helper()
	cluster, err := f.get(helm)
	require.NoError(t, err, "start the shared cluster")
	return newEnv(t, cluster)
}

func (f *fixture) get(helm bool) (*devcluster.Cluster, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.helm != helm {
		if err := f.stop(); err != nil {
			return nil, err
		}
		f.helm = helm
	}
	if f.cluster == nil && f.err == nil {
		f.cluster, f.err = f.start()
	}
	return f.cluster, f.err
}

func (f *fixture) stop() error {
	cluster, borrowed := f.cluster, f.borrowed
	f.cluster, f.borrowed, f.err = nil, false, nil
	if cluster == nil {
		return nil
	}
	err := cluster.Close()
	if !borrowed {
		err = errors.Join(err, devcluster.Down(cluster.Dir))
	}
	return err
}

func (f *fixture) start() (*devcluster.Cluster, error) {
	if dir := os.Getenv(existingVariable); dir != "" {
		if !filepath.IsAbs(dir) {
			dir = filepath.Join(Checkout(), dir)
		}
		existing, err := devcluster.Open(devcluster.Dir(dir), io.Discard)
		if err != nil {
			return nil, fmt.Errorf("%s=%s: %w", existingVariable, dir, err)
		}
		if existing.Options().Helm == f.helm {
			f.borrowed = true
			return existing, nil
		}
		_ = existing.Close()
	}
	kind := "--real-node"
	if f.helm {
		kind = "--helm"
	}
	dir, err := newDir()
	if err != nil {
		return nil, err
	}
	return up(dir, "--pools="+DefaultPool+","+SecondPool, "--hosts=2", "--audit-log", kind)
}

// Private starts a cluster for one test, with the given flags of `devcluster up`. It costs a control plane.
func Private(t *testing.T, flags ...string) *Env {
	t.Helper()
	dir, err := newDir()
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, devcluster.Down(dir)) })
	cluster, err := up(dir, flags...)
	require.NoError(t, err)
	t.Cleanup(func() { _ = cluster.Close() })
	return newEnv(t, cluster)
}

// newDir avoids /tmp, which is often in memory, and too small for hosts' disks.
func newDir() (devcluster.Dir, error) {
	dir, err := os.MkdirTemp("/var/tmp", "vmpool-e2e-")
	if err != nil {
		return "", err
	}
	_, err = fmt.Fprintln(toJanitor, dir)
	return devcluster.Dir(dir), err
}

func up(dir devcluster.Dir, flags ...string) (*devcluster.Cluster, error) {
	var output bytes.Buffer
	cmd := DevclusterCommand(dir, append([]string{"up"}, flags...)...)
	cmd.Stdout, cmd.Stderr = &output, &output
	if err := cmd.Run(); err != nil {
		return nil, fmt.Errorf("devcluster up: %w\n%s\n%s", err, &output, serviceLogs(dir))
	}
	return devcluster.Open(dir, io.Discard)
}

// DevclusterCommand returns a run of bin/devcluster on the cluster in dir.
func DevclusterCommand(dir devcluster.Dir, args ...string) *exec.Cmd {
	cmd := exec.Command(filepath.Join(Checkout(), "bin/devcluster"), args...)
	cmd.Env = append(os.Environ(), "VMPOOL_DEV_DIR="+string(dir))
	return cmd
}

// Checkout returns the root of the repository.
var Checkout = sync.OnceValue(func() string {
	dir, err := os.Getwd()
	for ; err == nil && dir != "/"; dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "go.mod")); err == nil {
			return dir
		}
	}
	panic("the end-to-end tests must run in the checkout")
})
