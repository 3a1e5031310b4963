package host

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus/testutil"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/host/podlog"
)

func TestAnExitIsReportedAfterItsLogOrATimeout(t *testing.T) {
	for _, delivers := range []bool{true, false} {
		withHost(t, func(t *testing.T, f *fixture) {
			f.ensure(oneShot())
			vm := f.vms["uid-1"]
			f.change(func() { vm.holdsLogs = true; vm.print("main", "last words"); vm.exit("main", 0) })
			f.pass(20 * time.Second)
			assert.NotNil(t, f.main("uid-1").GetRunning())
			f.change(func() { vm.holdsLogs = !delivers })
			f.pass(10 * time.Second)
			f.requireState("uid-1", gone, podv1.Phase_PHASE_SUCCEEDED)
			assert.Equal(t, delivers, strings.Contains(f.log("uid-1", 0), "last words"))
			assert.Equal(t, delivers, !slices.Contains(f.events(), "LogsIncomplete"))
		})
	}
}

func TestAPodThatHasStoppedInTimeIsNotKilledOverItsLog(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		pod := testPod(1)
		f.ensure(pod)
		vm := f.vms["uid-1"]
		f.change(func() { vm.holdsLogs = true; vm.print("main", "last words") })
		pod.Stop = &podv1.Stop{GracePeriod: durationpb.New(time.Second)}
		f.ensure(pod)
		f.pass(20 * time.Second)
		f.change(func() { vm.holdsLogs = false })
		assert.Equal(t, gone, f.report("uid-1").VmState)
		assert.Contains(t, f.log("uid-1", 0), "last words")
	})
}

func TestOnlyTheLastTwoRunsKeepTheirLogs(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		f.ensure(testPod(1))
		for range 2 {
			f.change(func() { f.vms["uid-1"].exit("main", 1) })
		}
		assert.Equal(t, "run 1\nrun 2\n", f.log("uid-1", 1)+f.log("uid-1", 2))
		for _, request := range []*hostv1.ReadLogRequest{{Uid: "uid-1", Container: "main"}, {Uid: "uid-1", Container: "../.."}, {Uid: "other"}} {
			assert.Equal(t, codes.NotFound, status.Code(f.host.ReadLog(request, newPipe[hostv1.ReadLogRequest, hostv1.ReadLogResponse](t.Context()))))
		}
	})
}

func TestAFloodIsHeldToItsRates(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		f.ensure(testPod(1))
		f.ensure(testPod(2))
		f.events()
		vm := f.vms["uid-1"]
		f.change(func() {
			for range 1000 {
				vm.print("main", strings.Repeat("x", 1000))
				vm.events = append(vm.events, &podv1.Event{Reason: "Noise"})
			}
			f.vms["uid-2"].print("main", "a neighbour")
		})
		assert.Less(t, len(f.log("uid-1", 0)), 200_000)
		assert.Contains(t, f.log("uid-2", 0), "a neighbour")
		assert.Len(t, f.events(), 100)

		before := max(f.report("uid-1").Version, f.report("uid-2").Version)
		for range 101 {
			f.change(func() { vm.container("main").Ready = !vm.container("main").Ready })
		}
		assert.Less(t, f.report("uid-1").Version-before, uint64(41))
		f.pass(time.Minute)
		assert.False(t, f.main("uid-1").Ready, "the newest status gets through in the end")
		assert.Len(t, f.log("uid-1", 0), len("run 0\n")+1000*1001)
	})
}

func TestAMalformedLogIsCutOff(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		f.ensure(testPod(1))
		vm, run := f.vms["uid-1"], podlog.Run{Container: "main"}
		f.change(func() { vm.logs[run] = append(vm.logs[run], "{\"log\": \"forged\"}\n"...) })
		assert.Contains(t, f.events(), "LogsIncomplete")
		assert.Equal(t, "run 0\n", f.log("uid-1", 0))
	})
}

func TestStreamCarriesInputOutputAndTheExitCode(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		f.ensure(testPod(1))
		exec := func(container string) (*pipe[hostv1.StreamRequest, podv1.StreamOutput], error) {
			call := newPipe[hostv1.StreamRequest, podv1.StreamOutput](t.Context())
			target := &podv1.StreamTarget{Kind: &podv1.StreamTarget_Exec_{Exec: &podv1.StreamTarget_Exec{Container: container}}}
			call.requests <- &hostv1.StreamRequest{Kind: &hostv1.StreamRequest_Open_{Open: &hostv1.StreamRequest_Open{Uid: "uid-1", Target: target}}}
			call.requests <- &hostv1.StreamRequest{Kind: &hostv1.StreamRequest_Input{Input: &podv1.StreamInput{Kind: &podv1.StreamInput_Stdin{Stdin: []byte("hi")}}}}
			close(call.requests)
			return call, f.host.Stream(call)
		}
		// More than a pod may have open at once, so that a leaked slot would show.
		for range 250 {
			call, err := exec("main")
			require.NoError(t, err)
			require.Equal(t, "hi", string((<-call.sent).GetStdout()))
			require.EqualValues(t, 7, (<-call.sent).GetExitCode())
			_, err = exec("other")
			require.Equal(t, codes.NotFound, status.Code(err))
		}
	})
}

func TestAPodThatEndsLetsItsStreamsFinishForAWhile(t *testing.T) {
	for _, finishes := range []bool{true, false} {
		withHost(t, func(t *testing.T, f *fixture) {
			f.ensure(oneShot())
			vm := f.vms["uid-1"]
			call, ended := f.exec("uid-1")
			f.change(func() { vm.exit("main", 0) })
			f.pass(4 * time.Second)
			require.False(t, vm.dead)
			if finishes {
				close(call.requests)
				require.NoError(t, <-ended)
				assert.EqualValues(t, 7, (<-call.sent).GetExitCode())
				f.settle()
			} else {
				defer close(call.requests)
				f.pass(time.Second)
			}
			f.requireState("uid-1", gone, podv1.Phase_PHASE_SUCCEEDED)
		})
	}
}

func TestUsageLeavesOutSilentGuestsAndNeverFalls(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		f.ensure(testPod(1))
		f.ensure(testPod(2))
		f.change(func() { f.vms["uid-2"].hung = true })
		usage, err := f.host.ReadUsage(t.Context(), nil)
		require.NoError(t, err)
		assert.Len(t, usage.Pods, 1)
		assert.EqualValues(t, 3, usage.Pods["uid-1"].Processes)

		f.remove("uid-2")
		usage, err = f.host.ReadUsage(t.Context(), nil)
		require.NoError(t, err)
		assert.EqualValues(t, 2*time.Second, usage.Vms.CpuNanoseconds)
		assert.EqualValues(t, 1000, usage.Vms.MemoryBytes)

		require.NoError(t, testutil.GatherAndCompare(f.registry, strings.NewReader(`
# HELP vmpool_vm_network_transmit_bytes_total Bytes that a VM has sent.
# TYPE vmpool_vm_network_transmit_bytes_total counter
vmpool_vm_network_transmit_bytes_total{namespace="default",pod="pod-1",uid="uid-1"} 22
`), "vmpool_vm_network_transmit_bytes_total"))
	})
}
