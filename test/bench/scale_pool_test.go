//go:build e2e

package bench

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"

	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/devcluster"
	"github.com/vmpool/vmpool/internal/pool/leases"
	"github.com/vmpool/vmpool/internal/pool/vmhosts"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

// A simulatedPool is a dev cluster whose hosts are those of test/simhosts.
type simulatedPool struct {
	*harness.Env
	// machine runs the hosts, and moreHosts takes how many to add.
	machine   string
	moreHosts io.Writer
	hosts     *vmhosts.Informer
	pods      *podWatch

	hostCount, podsPerHost, podsNamed int
	// podsPlaced is how many of the pods are the pool's.
	podsPlaced int
}

func startSimulatedPool(t *testing.T, hosts, podsPerHost int) *simulatedPool {
	// The null kubelet sends no heartbeats.
	e := harness.Private(t, "--hosts=0", "--node-grace-period=24h", "--controller-arg=--pprof-address="+pprofAddress)
	t.Cleanup(func() {
		if t.Failed() {
			logs, _ := filepath.Glob(filepath.Join(e.Dir.Logs(), "*.pool.log"))
			for _, log := range logs {
				t.Logf("--- %s\n%s", filepath.Base(log), devcluster.Tail(log, 10))
			}
		}
		// This spares the harness listing and deleting every pod.
		require.NoError(t, devcluster.Down(e.Dir))
	})
	p := &simulatedPool{Env: e, podsPerHost: podsPerHost, hosts: vmhosts.NewInformer(e.VMHosts, harness.DefaultPool), pods: watchPods(e)}
	go p.hosts.RunWithContext(t.Context())
	p.startSimulator()
	began := time.Now()
	p.addHosts(hosts)
	t.Logf("%d hosts were Ready after %s", hosts, time.Since(began).Round(time.Second))
	p.Eventually("the Node to have every host's room", func() error {
		if room := p.PoolNode(harness.DefaultPool).Status.Allocatable.Pods().Value(); room < int64(hosts*podsPerHost) {
			return fmt.Errorf("it takes %d pods", room)
		}
		return nil
	})
	return p
}

func (p *simulatedPool) startSimulator() {
	ctx, program := p.T.Context(), filepath.Join(string(p.Dir), "config", "simhosts")
	build := exec.Command("go", "build", "-o", program, "./test/simhosts")
	build.Dir, build.Env = harness.Checkout(), append(os.Environ(), "CGO_ENABLED=0")
	p.Must(build)
	joining, err := p.Joining(ctx, harness.DefaultPool)
	require.NoError(p.T, err)
	p.machine, err = p.AddBareMachine(ctx)
	require.NoError(p.T, err)
	machine, err := p.Machine(ctx, p.machine)
	require.NoError(p.T, err)
	// /run is in memory. One disk could not take the flushes of a thousand.
	cmd := p.CommandOn(p.machine, program, "--dir=/run/simhosts", "--address="+machine.Address.String(),
		"--controllers="+strings.Join(joining.Controllers, ","), "--join-token="+joining.Token, "--ca-fingerprint="+joining.CAFingerprint,
		"--image="+devcluster.BusyboxImage, fmt.Sprint("--pods-per-host=", p.podsPerHost))
	cmd.Stderr = p.T.Output()
	p.moreHosts, err = cmd.StdinPipe()
	require.NoError(p.T, err)
	require.NoError(p.T, cmd.Start())
	p.T.Cleanup(func() { _, _ = cmd.Process.Kill(), cmd.Wait() })
}

// addHosts returns once every host is Ready and has witnesses.
func (p *simulatedPool) addHosts(count int) {
	_, err := fmt.Fprintln(p.moreHosts, count)
	require.NoError(p.T, err)
	p.hostCount += count
	p.Eventually("the hosts to be Ready", func() error {
		ready := 0
		for _, host := range p.hosts.List() {
			leased := meta.FindStatusCondition(host.Status.Conditions, v1alpha1.HostLeased)
			if leased != nil && leased.Reason == leases.ReasonWitnessed && meta.IsStatusConditionTrue(host.Status.Conditions, v1alpha1.HostReady) {
				ready++
			}
		}
		if ready < p.hostCount {
			return fmt.Errorf("%d of %d are", ready, p.hostCount)
		}
		return nil
	})
}

// awaitRest returns once the leader has done the writes that trail behind pods: VMHosts' figures, and events.
func (p *simulatedPool) awaitRest() {
	p.Eventually("the VMHosts to count every pod", func() error {
		var counted int64
		for _, host := range p.hosts.List() {
			used := host.Status.Used[corev1.ResourcePods]
			counted += used.Value()
		}
		if counted != int64(p.podsPlaced) {
			return fmt.Errorf("they count %d of %d", counted, p.podsPlaced)
		}
		return nil
	})
	last := -1.0
	p.Eventually("the events to end", func() error {
		before := last
		if last = p.apiMetrics().writesOf("events"); last != before {
			return fmt.Errorf("there have been %.0f", last)
		}
		return nil
	})
}

func (p *simulatedPool) leader() devcluster.Controller {
	leader, err := p.Leader(p.T.Context(), harness.DefaultPool)
	require.NoError(p.T, err)
	return leader
}
