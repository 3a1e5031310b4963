package host

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

func TestAGuestThatKeepsTalkingNonsenseIsReplaced(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		f.ensure(testPod(1))
		f.ensure(testPod(2))
		vm := f.vms["uid-1"]
		for range 12 {
			f.change(func() { vm.nonsense = 1 })
			f.pass(2 * time.Minute)
		}
		require.Equal(t, 1, f.boots["uid-1"], "a slip now and then costs only the session")

		f.change(func() { vm.nonsense = 1000 })
		f.pass(time.Minute)
		assert.Equal(t, map[string]int{"uid-1": 2, "uid-2": 1}, f.boots)
		assert.Contains(t, f.events(), "VMFailed")
	})
}

func TestNewRunsBuyAGuestNoMoreLogs(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		f.ensure(testPod(1))
		vm := f.vms["uid-1"]
		for range 10 {
			f.change(func() {
				vm.exit("main", 1)
				vm.print("main", strings.Repeat("x", 60<<10))
			})
		}
		metrics, err := f.registry.Gather()
		require.NoError(t, err)
		read := 0.0
		for _, family := range metrics {
			if family.GetName() == "vmpool_host_log_bytes_total" {
				read = family.Metric[0].Counter.GetValue()
			}
		}
		assert.Positive(t, read)
		assert.Less(t, read, float64(2*64<<10), "the burst, and one chunk")
	})
}

func TestAGuestThatDragsOutASaveHoldsUpNoOther(t *testing.T) {
	// The host saves one pod at a time.
	for name, dragOut := range map[string]func(*fixture){
		"hibernation": func(f *fixture) {
			f.change(func() { f.vms["uid-1"].ignoresFreeze = true })
			f.suspend(testPod(1), "slow")
		},
		"snapshots of a hung pod": func(f *fixture) {
			f.change(func() { f.vms["uid-1"].hung = true })
			f.captureInBackground("slow-1")
			f.captureInBackground("slow-2")
		},
		"thaw": func(f *fixture) {
			f.change(func() { f.vms["uid-1"].ignoresThaw = true })
			f.captureInBackground("slow")
		},
	} {
		withHost(t, func(t *testing.T, f *fixture) {
			f.ensure(testPod(1))
			f.ensure(testPod(2))
			dragOut(f)
			require.Nil(t, f.suspend(testPod(2), "quick"), name)
			f.pass(5 * time.Second)
			assert.NotEmpty(t, f.report("uid-2").Suspension.GetManifest(), name)
			_ = f.tryRemove("uid-1", 1) // It goes on after the call.
			f.pass(5 * time.Second)
			assert.NotContains(t, f.vms, "uid-1", name)
		})
	}
}

func (f *fixture) captureInBackground(id string) {
	request := &hostv1.CapturePodRequest{Order: f.nextOrder(), Uid: "uid-1", Generation: 1, Save: saveAs(id)}
	go func() { _, _ = f.host.CapturePod(f.t.Context(), request) }()
	f.settle()
}

func TestASaveThatLentItsSlotWaitsForOne(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		f.ensure(testPod(1))
		f.ensure(testPod(2))
		f.change(func() { f.vms["uid-1"].ignoresFreeze, f.slowPut = true, true })
		f.suspend(testPod(1), "first")
		f.suspend(testPod(2), "second")
		f.pass(5 * time.Second)
		f.change(func() { f.vms["uid-1"].ignoresFreeze = false })
		assert.True(t, f.vms["uid-2"].paused && !f.vms["uid-1"].paused)
		f.change(func() { f.slowPut = false })
		for _, uid := range []string{"uid-1", "uid-2"} {
			assert.NotEmpty(t, f.report(uid).Suspension.GetManifest(), uid)
		}
	})
}

func TestAPodHasItsLimitOfStreamsAndNoMore(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		f.ensure(testPod(1))
		f.ensure(testPod(2))
		var calls []*pipe[hostv1.StreamRequest, podv1.StreamOutput]
		open := func(uid string) chan error {
			call, ended := f.exec(uid)
			calls = append(calls, call)
			return ended
		}
		for range 200 {
			require.Empty(t, open("uid-1"))
		}
		err := <-open("uid-1")
		assert.Equal(t, codes.ResourceExhausted, status.Code(err))
		assert.ErrorContains(t, err, "limit of 200 open streams")
		assert.Empty(t, open("uid-2"))
		for _, call := range calls {
			close(call.requests)
		}
	})
}

func TestAPodHasItsLimitOfLogReadersAndNoMore(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		f.ensure(testPod(1))
		f.ensure(testPod(2))
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		ended := make(chan error, maxLogReaders)
		for range maxLogReaders {
			go func() {
				ended <- f.host.ReadLog(&hostv1.ReadLogRequest{Uid: "uid-1", Container: "main", Follow: true}, newPipe[hostv1.ReadLogRequest, hostv1.ReadLogResponse](ctx))
			}()
		}
		f.settle()
		require.Empty(t, ended)
		_, err := f.readLog(&hostv1.ReadLogRequest{Uid: "uid-1", Container: "main"})
		assert.Equal(t, codes.ResourceExhausted, status.Code(err))
		assert.ErrorContains(t, err, "limit of 200 readers")
		assert.Equal(t, "run 0\n", f.log("uid-2", 0))

		cancel()
		f.settle()
		assert.Equal(t, "run 0\n", f.log("uid-1", 0))
		assert.Empty(t, f.host.readers.open)
	})
}

func TestADescriptionMayHaveItsLimitsAndNoMore(t *testing.T) {
	pod := testPod(1)
	for i := 1; i <= maxContainers; i++ {
		require.NoError(t, checkPod(pod))
		pod.Containers = append(pod.Containers, &podv1.Container{Name: fmt.Sprint("c", i), Image: &podv1.Image{}})
	}
	assert.ErrorContains(t, checkPod(pod), "from 1 to 128")

	pod, content := testPod(1), make([]byte, MaxPodBytes)
	pod.Containers[0].Env = []*podv1.EnvVar{{Value: content[:MaxPodBytes-1024]}}
	assert.NoError(t, checkPod(pod))
	pod.Containers[0].Env[0].Value = content
	assert.ErrorContains(t, checkPod(pod), "the limit is 24Mi")
}
