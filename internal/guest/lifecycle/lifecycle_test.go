package lifecycle

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"
	"pgregory.net/rapid"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

const (
	always    = podv1.RestartPolicy_RESTART_POLICY_ALWAYS
	onFailure = podv1.RestartPolicy_RESTART_POLICY_ON_FAILURE
	never     = podv1.RestartPolicy_RESTART_POLICY_NEVER
)

// simulation plays the supervisor, with processes that exit only when told to or killed.
type simulation struct {
	t require.TestingT
	*guestv1.Sync
	state *State
	now   time.Time
	wake  time.Time
}

// simulate takes each container's kind from the first letter of its name.
func simulate(t require.TestingT, policy podv1.RestartPolicy, names ...string) *simulation {
	s := &simulation{t: t, state: NewState(nil), now: time.Unix(1e9, 0), Sync: &guestv1.Sync{
		Pod:    &podv1.Pod{Name: "p", Namespace: "n", Uid: "u", RestartPolicy: policy, GracePeriod: durationpb.New(30 * time.Second)},
		Images: map[string]*guestv1.ContainerImage{},
	}}
	s.state.SetUp = true
	for _, name := range names {
		kind := map[byte]podv1.ContainerKind{'i': initKind, 's': sidecarKind, 'r': regularKind, 'e': ephemeralKind}[name[0]]
		s.Pod.Containers = append(s.Pod.Containers, &podv1.Container{Name: name, Kind: kind, Image: &podv1.Image{Reference: "v1"}})
		s.pulled(name, "v1")
	}
	return s
}

func (s *simulation) pulled(name, reference string) {
	s.Images[name] = &guestv1.ContainerImage{Reference: reference, Outcome: &guestv1.ContainerImage_Disk{Disk: &guestv1.ImageDisk{}}}
}

// settle takes every step that is due and lists them.
func (s *simulation) settle() string {
	var steps []string
	for {
		require.Less(s.t, len(steps), 100, "no end of steps: %v", steps)
		switch step := Next(s.Sync, s.state, s.now).(type) {
		case EndPod:
			s.state.Ending = &step.Ending
			steps = append(steps, "end")
		case Start:
			container := s.state.Container(step.Container.Name)
			require.False(s.t, container.alive() || s.state.Ending != nil, "started %s", step.Container.Name)
			container.Begin(&Run{
				Reference: step.Container.Image.Reference, StartedAt: s.now, Ready: true, InPostStart: step.Container.PostStart != nil,
			})
			if step.Container.PostStart == nil && step.Container.StartupProbe == nil {
				container.MarkStarted()
			}
			steps = append(steps, "start "+step.Container.Name)
		case BeginStop:
			s.run(step.Container.Name).Stop = &step.Stop
		case Signal:
			s.run(step.Container.Name).Stop.SignalledAt = s.now
			steps = append(steps, "signal "+step.Container.Name)
		case Kill:
			s.run(step.Container.Name).Stop.Killed = true
			s.state.Container(step.Container.Name).Finish(137, "", "", s.now)
			steps = append(steps, "kill "+step.Container.Name)
		case Wait:
			s.wake = step.Until
			return strings.Join(steps, ", ")
		}
	}
}

func (s *simulation) run(name string) *Run { return s.state.Container(name).Run }

func (s *simulation) exit(name string, code int32) string {
	s.state.Container(name).Finish(code, "", "", s.now)
	return s.settle()
}

// sleep goes to the next planned wake-up.
func (s *simulation) sleep() string {
	require.False(s.t, s.wake.IsZero(), "no wake-up is planned")
	slept := s.wake.Sub(s.now)
	s.now = s.wake
	return fmt.Sprintf("%s: %s", slept, s.settle())
}

func (s *simulation) stop(grace time.Duration) string {
	s.Pod.Stop = &podv1.Stop{GracePeriod: durationpb.New(grace)}
	return s.settle()
}

func (s *simulation) status() *podv1.Status { return Report(s.Sync, s.state, s.now) }

// summary is the phase and each container's state.
func (s *simulation) summary() string {
	status := s.status()
	parts := []string{strings.TrimPrefix(status.Phase.String(), "PHASE_")}
	for _, c := range status.Containers {
		state := c.GetWaiting().GetReason() + c.GetTerminated().GetReason()
		if c.GetRunning() != nil {
			state = "running"
		}
		parts = append(parts, state)
	}
	return strings.Join(parts, " ")
}

func TestInitContainersAndSidecarsGoInOrder(t *testing.T) {
	s := simulate(t, never, "i1", "s1", "i2", "s2", "r1", "r2")
	s.Pod.Containers[1].StartupProbe = &podv1.Probe{}
	assert.Equal(t, "start i1", s.settle())
	assert.Equal(t, "start s1", s.exit("i1", 0))
	assert.Equal(t, "PENDING Completed running PodInitializing PodInitializing PodInitializing PodInitializing", s.summary())
	assert.True(t, s.status().Containers[0].Ready)
	s.state.Container("s1").MarkStarted()
	assert.Equal(t, "start i2", s.settle())
	assert.Equal(t, "start s1", s.exit("s1", 0), "a sidecar restarts under any policy")
	assert.False(t, s.status().Initialized)
	assert.Equal(t, "start s2, start r1, start r2", s.exit("i2", 0))
	assert.True(t, s.status().Initialized)

	assert.Empty(t, s.exit("r1", 0))
	assert.Equal(t, "end, signal s2", s.exit("r2", 0))
	assert.Equal(t, "signal s1", s.exit("s2", 143))
	assert.Equal(t, podv1.Phase_PHASE_RUNNING, s.status().Phase)
	assert.Equal(t, "30s: kill s1", s.sleep())
	assert.Equal(t, podv1.Phase_PHASE_SUCCEEDED, s.status().Phase, "a sidecar's exit code does not count")
}

func TestRestartPolicy(t *testing.T) {
	for _, c := range []struct {
		policy         podv1.RestartPolicy
		first          string
		code           int32
		steps, summary string
	}{
		{always, "r", 0, "start r", "RUNNING running"},
		{onFailure, "r", 0, "end", "SUCCEEDED Completed"},
		{onFailure, "r", 1, "start r", "RUNNING running"},
		{never, "r", 1, "end", "FAILED Error"},
		{always, "i", 1, "start i", "PENDING running PodInitializing"},
		{never, "i", 1, "end", "FAILED Error PodInitializing"},
	} {
		s := simulate(t, c.policy, slices.Compact([]string{c.first, "r"})...)
		s.settle()
		assert.Equal(t, c.steps, s.exit(c.first, c.code), c)
		assert.Equal(t, c.summary, s.summary(), c)
	}
}

func TestBackoff(t *testing.T) {
	s := simulate(t, always, "r")
	s.settle()
	assert.Equal(t, "start r", s.exit("r", 1), "the first restart is immediate")
	before := s.status()
	assert.Empty(t, s.exit("r", 2))
	status := s.status()
	assert.Equal(t, "back-off 10s restarting failed container=r pod=p_n(u)", status.Containers[0].GetWaiting().Message)
	assert.EqualValues(t, 2, status.Containers[0].LastTermination.ExitCode)
	assert.EqualValues(t, 1, status.Containers[0].RestartCount)
	require.Len(t, Events(s.Pod, before, status), 1)
	assert.Empty(t, Events(s.Pod, status, status))

	for _, delay := range []string{"10s", "20s", "40s", "1m20s", "2m40s", "5m0s", "5m0s"} {
		assert.Equal(t, delay+": start r", s.sleep())
		s.exit("r", 1)
	}
	s.sleep()
	s.now = s.now.Add(11 * time.Minute)
	assert.Equal(t, "start r", s.exit("r", 1), "a long run wipes the back-off out")
	s.exit("r", 1)
	s.Pod.Containers[0].Image.Reference = "v2"
	s.pulled("r", "v2")
	assert.Equal(t, "start r", s.settle(), "and so does a new image")
}

func TestGracePeriod(t *testing.T) {
	s := simulate(t, always, "s", "r")
	s.Pod.Containers[1].PreStop = &podv1.Action{}
	s.settle()
	assert.Equal(t, "end", s.stop(time.Minute), "the hook comes before the signal")
	s.now = s.now.Add(time.Second)
	assert.Empty(t, s.stop(time.Hour), "the period never grows")
	assert.Equal(t, "end", s.stop(5*time.Second))
	assert.Equal(t, "5s: signal s, signal r", s.sleep())
	assert.Equal(t, "2s: kill s, kill r", s.sleep())
	assert.Equal(t, "FAILED Error Error", s.summary())
}

func TestStopBeforeAnythingRan(t *testing.T) {
	s := simulate(t, always, "r")
	s.state.SetUp = false
	assert.Empty(t, s.settle())
	assert.Equal(t, "PENDING ContainerCreating", s.summary())
	s.stop(0)
	assert.Equal(t, "FAILED ContainerStatusUnknown", s.summary())
}

func TestPodFailsForAReasonWhateverItsExitCodes(t *testing.T) {
	for reason, cause := range map[string]func(*simulation){
		"DeadlineExceeded": func(s *simulation) {
			s.Pod.Deadline = timestamppb.New(s.now.Add(time.Minute))
			s.settle()
			s.now = s.wake
		},
		"Evicted":   func(s *simulation) { s.state.Eviction = "too much" },
		"Preempted": func(s *simulation) { s.Pod.Stop = &podv1.Stop{Reason: "Preempted"} },
	} {
		s := simulate(t, always, "r")
		s.settle()
		cause(s)
		assert.Equal(t, "end, signal r", s.settle(), reason)
		s.exit("r", 0)
		assert.Equal(t, "FAILED Completed", s.summary(), reason)
		assert.Equal(t, reason, s.status().Reason)
	}
}

func TestFailedProbe(t *testing.T) {
	for policy, then := range map[podv1.RestartPolicy]string{onFailure: "start r", never: "end"} {
		s := simulate(t, policy, "r")
		s.settle()
		s.run("r").Fault = &Fault{Probe: "liveness", Grace: new(7 * time.Second)}
		assert.Equal(t, "signal r", s.settle())
		assert.Equal(t, 7*time.Second, s.wake.Sub(s.now))
		assert.Equal(t, then, s.exit("r", 0))
	}
}

func TestPostStartHoldsUpLaterContainers(t *testing.T) {
	s := simulate(t, never, "r1", "r2")
	s.Pod.Containers[0].PostStart = &podv1.Action{}
	assert.Equal(t, "start r1", s.settle())
	assert.Equal(t, "PENDING ContainerCreating ContainerCreating", s.summary())
	s.run("r1").InPostStart = false
	assert.Equal(t, "start r2", s.settle())
}

func TestImages(t *testing.T) {
	s := simulate(t, never, "r1", "r2")
	delete(s.Images, "r1")
	assert.Empty(t, s.settle(), "a pull holds up the containers after it")
	s.Images["r1"] = &guestv1.ContainerImage{Reference: "v1", Outcome: &guestv1.ContainerImage_Waiting{Waiting: &podv1.Waiting{Reason: "ErrImagePull"}}}
	assert.Equal(t, "start r2", s.settle(), "a failed one does not")
	assert.Equal(t, "PENDING ErrImagePull running", s.summary())

	delete(s.Images, "r2")
	assert.Empty(t, s.settle())
	s.Pod.Containers[1].Image.Reference = "v2"
	assert.Equal(t, "signal r2", s.settle())
	s.pulled("r2", "v1")
	assert.Empty(t, s.exit("r2", 0))
	s.pulled("r2", "v2")
	assert.Equal(t, "start r2", s.settle(), "a changed image restarts under any policy")
}

func TestEachRunWaitsForItsPull(t *testing.T) {
	s := simulate(t, always, "r")
	s.Images["r"].LastRun = new(uint32(0))
	assert.Equal(t, "start r", s.settle())
	assert.Empty(t, s.exit("r", 1))
	assert.Equal(t, "RUNNING Error", s.summary())
	s.Images["r"].LastRun = new(uint32(1))
	assert.Equal(t, "start r", s.settle())
}

func TestContainersThatCannotBeCreated(t *testing.T) {
	s := simulate(t, never, "r1", "r2")
	s.Pod.Containers[0].ConfigError = "no such secret"
	*s.state.Container("r2") = Container{Refusal: &podv1.Waiting{Reason: ReasonCreateError}, RetryAt: s.now.Add(RetryInterval)}
	assert.Empty(t, s.settle())
	assert.Equal(t, "PENDING CreateContainerConfigError CreateContainerError", s.summary())
	assert.Equal(t, "Error: no such secret", Events(s.Pod, nil, s.status())[0].Message)
	assert.Equal(t, "10s: start r2", s.sleep())
	s.Pod.Containers[0].ConfigError = ""
	assert.Equal(t, "start r1", s.settle())
}

func TestEphemeralContainersRunOnceAndAtAnyTime(t *testing.T) {
	s := simulate(t, onFailure, "i", "r", "e1", "e2")
	assert.Equal(t, "start i, start e1, start e2", s.settle())
	assert.Empty(t, s.exit("e1", 1))
	s.exit("i", 0)
	assert.Equal(t, "end, signal e2", s.exit("r", 0))
}

func TestAfterACrash(t *testing.T) {
	s := simulate(t, onFailure, "i", "r1", "r2")
	s.settle()
	s.exit("i", 0)
	s.exit("r1", 0)
	s.exit("r2", 1)
	s.state.Container("r2").Finish(137, "ContainerStatusUnknown", "", s.now)
	s.state = NewState(s.status())
	s.state.SetUp = true
	assert.Equal(t, "start i", s.settle())
	assert.Equal(t, "start r2", s.exit("i", 0), "a container that has succeeded stays done")
	r2 := s.status().Containers[2]
	assert.EqualValues(t, 2, r2.RestartCount)
	assert.Equal(t, "ContainerStatusUnknown", r2.LastTermination.Reason)
}

func TestMessagesShareABudget(t *testing.T) {
	s := simulate(t, never, "r1", "r2", "r3", "r4")
	s.settle()
	s.state.Container("r1").Finish(0, "", strings.Repeat("x", 4096), s.now)
	assert.Len(t, s.status().Containers[0].GetTerminated().Message, 3072)
}

func TestEviction(t *testing.T) {
	pod := &podv1.Pod{
		EphemeralStorageLimitBytes: 3e6,
		Volumes:                    []*podv1.Volume{{Name: "v", Source: &podv1.Volume_EmptyDir{EmptyDir: &podv1.EmptyDir{SizeLimitBytes: 2 << 20}}}},
		Containers:                 []*podv1.Container{{Name: "c", Limits: &podv1.Limits{EphemeralStorageBytes: 1500 << 10}}},
	}
	used := func(volume, container int64) string {
		return Eviction(pod, Storage{Volumes: map[string]int64{"v": volume}, Containers: map[string]int64{"c": container}})
	}
	assert.EqualValues(t, 1500<<10, SmallestStorageLimit(pod))
	assert.Zero(t, SmallestStorageLimit(&podv1.Pod{}))
	assert.Empty(t, used(2<<20, 0))
	assert.Equal(t, `Usage of EmptyDir volume "v" exceeds the limit "2Mi". `, used(2<<20+1, 0))
	assert.Equal(t, `Pod ephemeral local storage usage exceeds the total limit of containers 3M. `, used(2e6, 1e6+1))
	assert.Contains(t, used(0, 2e6), "Container c exceeded its local ephemeral storage limit")
}

// Whatever happens in whatever order, a stopped pod ends in time, and its last status is final.
func TestAnyPodEnds(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var names []string
		for i, kind := range slices.Concat(
			rapid.SliceOfN(rapid.SampledFrom([]string{"i", "s"}), 0, 3).Draw(t, "init"), []string{"r"},
			rapid.SampledFrom([][]string{{}, {"r"}, {"r", "e"}}).Draw(t, "more"),
		) {
			names = append(names, fmt.Sprint(kind, i))
		}
		s := simulate(t, rapid.SampledFrom([]podv1.RestartPolicy{always, onFailure, never}).Draw(t, "policy"), names...)
		for _, spec := range s.Pod.Containers {
			if rapid.Bool().Draw(t, "preStop") {
				spec.PreStop = &podv1.Action{}
			}
		}
		s.settle()
		for range rapid.IntRange(0, 20).Draw(t, "happenings") {
			name := rapid.SampledFrom(names).Draw(t, "container")
			switch what := rapid.IntRange(0, 3).Draw(t, "what"); {
			case what <= 1 && s.state.Container(name).alive():
				s.exit(name, int32(what))
			case what == 2 && s.state.Container(name).alive():
				s.run(name).Fault = &Fault{Probe: "liveness"}
				s.settle()
			case !s.wake.IsZero():
				s.sleep()
			}
		}
		limit := s.now.Add(time.Minute + minGrace)
		for s.stop(time.Minute); !s.wake.IsZero(); {
			s.sleep()
		}
		require.False(t, s.now.After(limit))
		final := s.status()
		require.Contains(t, []podv1.Phase{podv1.Phase_PHASE_SUCCEEDED, podv1.Phase_PHASE_FAILED}, final.Phase)
		for _, container := range final.Containers {
			require.Nil(t, container.GetRunning())
		}
		s.Pod.Stop.Reason = "Late"
		require.Empty(t, s.settle())
		require.True(t, proto.Equal(final, s.status()))
	})
}
