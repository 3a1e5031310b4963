package host

import (
	"context"
	"errors"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/host/worker"
)

func (p *process) Take(ctx context.Context, uid string, size *podv1.Machine, address netip.Addr, policy *podv1.NetworkPolicy) (_ worker.VM, err error) {
	p.mu.Lock()
	found, err := p.warm > 0, p.stockError
	p.warm = max(p.warm-1, 0)
	p.mu.Unlock()
	if !found || err != nil {
		return nil, err
	}
	tap, err := p.Plug(address, policy)
	if err != nil {
		return nil, err
	}
	defer tap.Close()
	return p.Start(ctx, uid, size, tap, nil)
}

func TestAPodWithAWarmVMStartsNoOther(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		f.change(func() { f.warm = 1 })
		f.ensure(testPod(1))
		f.requireState("uid-1", running, podv1.Phase_PHASE_RUNNING)
		assert.Equal(t, 1, f.boots["uid-1"])
		assert.NotContains(t, f.spans.Steps(f.onlyStart()), "start VM")
	})
}

func TestAPodWhoseWarmVMFailsStartsItsOwnAtOnce(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		f.change(func() { f.warm, f.stockError = 1, errors.New("no such device") })
		f.ensure(testPod(1))
		f.requireState("uid-1", running, podv1.Phase_PHASE_RUNNING)
		events := f.events()
		assert.Contains(t, events, "WarmVMFailed")
		assert.NotContains(t, events, "FailedCreatePodSandBox")
	})
}
