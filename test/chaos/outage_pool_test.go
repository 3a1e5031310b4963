//go:build chaos

package chaos

import (
	"fmt"
	"os"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/devcluster"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

// stricken is a pool in an outage, with the pods that must outlast it.
type stricken struct {
	*harness.Env
	pool  string
	hosts []string
	// pods are as they were before the outage.
	pods []*corev1.Pod
}

// addHosts adds hosts that are no nodes, and returns once every host's lease has the reason.
func (s *stricken) addHosts(count int, reason string) {
	for range count {
		host, err := s.AddOutsideHost(s.T.Context(), s.pool)
		require.NoError(s.T, err)
		s.hosts = append(s.hosts, host)
	}
	s.awaitLeases(reason, s.hosts...)
}

func (s *stricken) vmHost(name string) *v1alpha1.VMHost {
	host, err := s.VMHosts.Get(s.T.Context(), name, metav1.GetOptions{})
	require.NoError(s.T, err)
	return host
}

func (s *stricken) awaitLeases(reason string, hosts ...string) {
	for _, name := range hosts {
		s.Eventually("the lease of "+name+" to be "+reason, func() error {
			if leased := meta.FindStatusCondition(s.vmHost(name).Status.Conditions, v1alpha1.HostLeased); leased == nil || leased.Reason != reason {
				return fmt.Errorf("it is %v", leased)
			}
			return nil
		})
	}
}

func (s *stricken) now(pod *corev1.Pod) *corev1.Pod { return s.In(pod.Namespace).GetPod(pod.Name) }

func (s *stricken) vms() map[types.UID]devcluster.Process {
	processes, err := s.Cluster.Processes(s.T.Context(), devcluster.ProgramQEMU, s.hosts...)
	require.NoError(s.T, err)
	vms := map[types.UID]devcluster.Process{}
	for _, process := range processes {
		vms[process.Pod] = process
	}
	return vms
}

// endure lets time pass, in which every pod must stay and its VM must run. It also calls each about once a second.
func (s *stricken) endure(length time.Duration, each func()) {
	before := s.vms()
	ticks := time.Tick(time.Second)
	for end := time.Now().Add(length); time.Now().Before(end); <-ticks {
		vms := s.vms()
		for _, pod := range s.pods {
			require.NotZero(s.T, vms[pod.UID].PID, "pod %s has no VM", pod.Name)
			require.Equal(s.T, before[pod.UID].PID, vms[pod.UID].PID, "the VM of pod %s", pod.Name)
			require.False(s.T, vms[pod.UID].Stopped, "the VM of pod %s is paused", pod.Name)
			now := s.now(pod)
			require.Nil(s.T, now.DeletionTimestamp, "pod %s is evicted", pod.Name)
			require.Equal(s.T, corev1.PodRunning, now.Status.Phase, "pod %s", pod.Name)
		}
		each()
	}
}

// assertNeverPaused finds the pauses that were too short for endure to meet.
func (s *stricken) assertNeverPaused() {
	for _, host := range s.hosts {
		path, err := s.Path(s.T.Context(), host, devcluster.HostStateDir+"/keeper/log")
		require.NoError(s.T, err)
		log, err := os.ReadFile(path)
		require.NoError(s.T, err)
		assert.Contains(s.T, string(log), "took new terms", host)
		assert.NotContains(s.T, string(log), "the VMs are paused", host)
	}
}

// awaitRestored returns once every pod is ready, with the containers that it had.
func (s *stricken) awaitRestored() {
	for _, pod := range s.pods {
		now := s.In(pod.Namespace).WaitReady(pod.Name)
		assert.Equal(s.T, pod.UID, now.UID, pod.Name)
		assert.Equal(s.T, pod.Status.ContainerStatuses, now.Status.ContainerStatuses, pod.Name)
	}
}
