//go:build e2e

package e2e

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/devcluster"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

const (
	shortLease = 8 * time.Second
	fencedPod  = "db-0"
)

// pulses has, by pod, when its guest was heard running, on a path that no partition touches.
type pulses struct {
	mu          sync.Mutex
	first, last map[types.UID]time.Time
}

// listenForPulses also returns a script for a pod that has its UID in $UID.
func listenForPulses(e *harness.Env) (p *pulses, script string) {
	var listener net.Listener
	require.NoError(e.T, e.InNetwork(e.T.Context(), devcluster.ControlPlane, func() (err error) {
		listener, err = net.Listen("tcp", devcluster.OutOfBandAddress+":0")
		return err
	}))
	e.T.Cleanup(func() { _ = listener.Close() })
	p = &pulses{first: map[types.UID]time.Time{}, last: map[types.UID]time.Time{}}
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			context.AfterFunc(e.T.Context(), func() { _ = conn.Close() })
			go func() {
				for lines := bufio.NewScanner(conn); lines.Scan(); {
					p.note(types.UID(lines.Text()))
				}
			}()
		}
	}()
	return p, fmt.Sprintf("while :; do echo $UID; sleep 0.2; done | nc %s %d", devcluster.OutOfBandAddress, listener.Addr().(*net.TCPAddr).Port)
}

func (p *pulses) note(uid types.UID) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.last[uid] = time.Now(); p.first[uid].IsZero() {
		p.first[uid] = p.last[uid]
	}
}

func (p *pulses) of(pod *corev1.Pod) (first, last time.Time) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.first[pod.UID], p.last[pod.UID]
}

// fenced is a StatefulSet of one pod, in a pool with a short lease.
type fenced struct {
	*harness.Env
	hosts  []string
	pulses *pulses
	// pod is the present one, as it was when it became ready.
	pod *corev1.Pod
	// fullVM shares the first host of the pod, and its fate.
	fullVM *corev1.Pod
}

func TestACutOffHostIsFenced(t *testing.T) {
	e := harness.Plain(t)
	f := &fenced{Env: e, hosts: e.Hosts(harness.DefaultPool, 3)}
	t.Cleanup(func() {
		assert.NoError(t, errors.Join(e.HealAll(context.Background()), e.SetControllerArgs(context.Background(), harness.DefaultPool)))
	})
	require.NoError(t, e.SetControllerArgs(t.Context(), harness.DefaultPool, "--host-lease-duration="+shortLease.String()))
	f.start()
	for _, step := range []struct {
		name string
		run  func(*fenced)
	}{
		{"having lost only the leader it keeps running", loseOnlyTheLeader},
		{"returning sooner it resumes", returnSooner},
		{"without hostd it pauses before the replacement starts, and for good", returnLater},
		{"declared dead it is emptied at once", declareDead},
	} {
		require.True(t, t.Run(step.name, func(t *testing.T) {
			f.Env = e.For(t)
			step.run(f)
		}))
	}
}

func (f *fenced) start() {
	var script string
	f.pulses, script = listenForPulses(f.Env)
	template := harness.Pod("", script).Spec
	template.RestartPolicy, template.TerminationGracePeriodSeconds = corev1.RestartPolicyAlways, new(int64(1))
	template.Containers[0].Env = []corev1.EnvVar{{Name: "UID", ValueFrom: &corev1.EnvVarSource{FieldRef: &corev1.ObjectFieldSelector{FieldPath: "metadata.uid"}}}}
	labels := map[string]string{"app": "db"}
	_, err := f.Kube.AppsV1().StatefulSets(f.Namespace).Create(f.T.Context(), &appsv1.StatefulSet{
		ObjectMeta: metav1.ObjectMeta{Name: "db"},
		Spec: appsv1.StatefulSetSpec{
			Selector: &metav1.LabelSelector{MatchLabels: labels},
			Template: corev1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: labels}, Spec: template},
		},
	}, metav1.CreateOptions{})
	require.NoError(f.T, err)
	f.pod = f.WaitReady(fencedPod)
	image := pushDisk(f.Env, "idle", bootSector("idle", false))
	f.Create(fullVM("machine", image, "128Mi", "16Mi", api.AnnotationHostSelector+"="+onlyHost(f.host())))
	f.fullVM = f.WaitPhase("machine", corev1.PodRunning)
	f.awaitPulse()
	f.awaitAllFenced()
}

func loseOnlyTheLeader(f *fenced) {
	machines, err := f.Machines(f.T.Context(), devcluster.RoleController)
	require.NoError(f.T, err)
	partition := devcluster.Partition{From: []string{f.host()}}
	for _, machine := range machines {
		partition.To = append(partition.To, machine.Name)
	}
	// It stays for the next step, which then takes less time.
	_, err = f.Partition(f.T.Context(), partition)
	require.NoError(f.T, err)
	outlived := time.Now().Add(shortLease * 3 / 2)
	f.Eventually("the pod to outlive the leader's last grant", func() error {
		require.False(f.T, f.paused(f.pod))
		require.Equal(f.T, v1alpha1.LeaseHeld, f.vmHost(f.host()).Status.Lease.State)
		if _, last := f.pulses.of(f.pod); last.Before(outlived) {
			return errors.New("it is too soon")
		}
		return nil
	})
	f.awaitLease(f.host(), "Vouched")
	assert.Equal(f.T, corev1.ConditionTrue, harness.Condition(f.GetPod(fencedPod), corev1.PodReady).Status)
}

func returnSooner(f *fenced) {
	require.NoError(f.T, f.CutHost(f.T.Context(), f.host()))
	f.awaitLease(f.host(), "Revoked")
	f.awaitPause()
	f.WaitPod(fencedPod, "not to be ready", func(pod *corev1.Pod) bool {
		return harness.Condition(pod, corev1.PodReady).Status == corev1.ConditionFalse
	})

	require.NoError(f.T, f.HealAll(f.T.Context()))
	resumed := f.WaitReady(fencedPod)
	require.Equal(f.T, f.pod.UID, resumed.UID)
	assert.Zero(f.T, resumed.Status.ContainerStatuses[0].RestartCount)
	f.awaitPulse()
	f.awaitAllFenced()
	assert.False(f.T, f.paused(f.fullVM))
	assert.Equal(f.T, corev1.PodRunning, f.GetPod(f.fullVM.Name).Status.Phase)
}

func returnLater(f *fenced) {
	stale := f.pod
	_, err := f.KeepDown(f.T.Context(), devcluster.ProgramHostd, f.host())
	require.NoError(f.T, err)
	failed := f.awaitFailure(func() {
		require.NoError(f.T, f.CutHost(f.T.Context(), f.host()))
	})
	assert.Equal(f.T, "HostLost", failed.Status.Reason)
	assert.True(f.T, f.paused(f.pod))
	assert.Equal(f.T, "HostLost", f.WaitPhase(f.fullVM.Name, corev1.PodFailed).Status.Reason)
	assert.True(f.T, f.paused(f.fullVM))
	f.awaitReplacement()

	require.NoError(f.T, f.HealAll(f.T.Context()))
	f.awaitAllFenced()
	assert.Empty(f.T, f.VMProcess(stale))
	waitForNoVM(f.Env, f.fullVM)
	f.assertRanBefore(stale)
}

func declareDead(f *fenced) {
	stale := f.pod
	declare := func(dead bool) {
		f.Kubectl("patch", "vmhost", harness.HostOf(stale), "--type=merge", fmt.Sprintf(`--patch={"spec":{"dead":%t}}`, dead))
	}
	f.T.Cleanup(func() { declare(false) })
	failed := f.awaitFailure(func() { declare(true) })
	assert.Equal(f.T, "HostDead", failed.Status.Reason)
	assert.Empty(f.T, f.VMProcess(stale), "a host that answers removes the VM first")
	f.awaitReplacement()
	assert.Regexp(f.T, `NotReady +DeclaredDead`, f.Kubectl("get", "vmhost", harness.HostOf(stale)))

	declare(false)
	f.awaitAllFenced()
	f.assertRanBefore(stale)
}

func (f *fenced) host() string { return harness.HostOf(f.pod) }

func (f *fenced) vmHost(name string) *v1alpha1.VMHost {
	host, err := f.VMHosts.Get(f.T.Context(), name, metav1.GetOptions{})
	require.NoError(f.T, err)
	return host
}

func (f *fenced) paused(pod *corev1.Pod) bool {
	vms, err := f.Cluster.Processes(f.T.Context(), devcluster.ProgramQEMU, f.host())
	require.NoError(f.T, err)
	index := slices.IndexFunc(vms, func(vm devcluster.Process) bool { return vm.Pod == pod.UID })
	require.GreaterOrEqual(f.T, index, 0, "the pod has no VM")
	return vms[index].Stopped
}

func (f *fenced) awaitPause() {
	f.Eventually("the VMs to be paused", func() error {
		if !f.paused(f.pod) || !f.paused(f.fullVM) {
			return errors.New("one runs")
		}
		return nil
	})
}

func (f *fenced) awaitPulse() {
	since := time.Now()
	f.Eventually("the pod to be heard", func() error {
		if _, last := f.pulses.of(f.pod); last.Before(since) {
			return fmt.Errorf("it was last heard at %v", last)
		}
		return nil
	})
}

func (f *fenced) awaitLease(name, reason string) {
	f.Eventually("the lease of "+name+" to be "+reason, func() error {
		if leased := meta.FindStatusCondition(f.vmHost(name).Status.Conditions, v1alpha1.HostLeased); leased == nil || leased.Reason != reason {
			return fmt.Errorf("it is %v", leased)
		}
		return nil
	})
}

// awaitAllFenced returns once every host is ready, and holds the short lease with witnesses.
func (f *fenced) awaitAllFenced() {
	for _, name := range f.hosts {
		f.awaitLease(name, "Witnessed")
		f.Eventually(name+" to hold the short lease", func() error {
			status := f.vmHost(name).Status
			if terms := status.Lease.Terms; len(terms) != 1 || float64(terms[0].Seconds) != shortLease.Seconds() || !meta.IsStatusConditionTrue(status.Conditions, v1alpha1.HostReady) {
				return fmt.Errorf("it is %s with %+v", status.Summary.State, terms)
			}
			return nil
		})
	}
}

// awaitFailure watches, since the StatefulSet deletes a failed pod at once.
func (f *fenced) awaitFailure(fault func()) *corev1.Pod {
	ctx, cancel := context.WithTimeout(f.T.Context(), harness.Patience)
	defer cancel()
	changes, err := f.Kube.CoreV1().Pods(f.Namespace).Watch(ctx, metav1.ListOptions{ResourceVersion: "0"})
	require.NoError(f.T, err)
	defer changes.Stop()
	start := time.Now()
	fault()
	for change := range changes.ResultChan() {
		if pod, ok := change.Object.(*corev1.Pod); ok && pod.UID == f.pod.UID && pod.Status.Phase == corev1.PodFailed {
			f.T.Log("the pod failed after", time.Since(start))
			assert.Equal(f.T, corev1.ConditionTrue, harness.Condition(pod, corev1.DisruptionTarget).Status)
			return pod
		}
	}
	require.FailNow(f.T, "the pod has not failed")
	return nil
}

func (f *fenced) awaitReplacement() {
	stale := f.pod
	f.pod = f.WaitPod(fencedPod, "to be replaced", func(pod *corev1.Pod) bool {
		return pod.UID != stale.UID && harness.Condition(pod, corev1.PodReady).Status == corev1.ConditionTrue
	})
	assert.NotEqual(f.T, harness.HostOf(stale), f.host())
	f.awaitPulse()
}

func (f *fenced) assertRanBefore(stale *corev1.Pod) {
	_, stopped := f.pulses.of(stale)
	started, _ := f.pulses.of(f.pod)
	assert.True(f.T, stopped.Before(started), "the old pod ran until %v, and its replacement from %v", stopped, started)
}
