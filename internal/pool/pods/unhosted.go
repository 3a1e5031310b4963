package pods

import (
	"sync"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/pool/placement"
	"github.com/vmpool/vmpool/internal/pool/podcache"
	"github.com/vmpool/vmpool/kubelet/podspec"
	"github.com/vmpool/vmpool/scheduler"
)

// unhosted adds up what waiting pods request. kube-scheduler counts them against the Node, although
// they take nothing of any host.
type unhosted struct {
	publish func(*podv1.Resources)

	mu    sync.Mutex
	pods  map[types.UID]scheduler.Resources
	total scheduler.Resources
}

// isHeld reports whether a pod's status says that it has no room on a host.
func isHeld(pod *corev1.Pod) bool {
	placed := placement.ConditionOf(pod)
	return placed != nil && placed.Status == corev1.ConditionFalse && placed.Reason != reasonVolumes && !podcache.Ended(pod)
}

// newUnhosted starts from the pods' records, so that a change of leader leaves the Node as it is.
func newUnhosted(pods []*corev1.Pod, publish func(*podv1.Resources)) *unhosted {
	u := &unhosted{publish: func(*podv1.Resources) {}, pods: map[types.UID]scheduler.Resources{}}
	for _, pod := range pods {
		if sleep, err := placement.HibernationOf(pod); err == nil {
			u.count(pod, sleep.Stage == placement.Asleep)
		}
	}
	u.publish = publish
	u.announce()
	return u
}

// count takes note of a pod. One that is asleep is counted elsewhere.
func (u *unhosted) count(pod *corev1.Pod, asleep bool) {
	if asleep || !isHeld(pod) {
		u.forget(pod.UID)
		return
	}
	requests := scheduler.ResourcesOf(podspec.Requests(pod))
	u.mu.Lock()
	defer u.mu.Unlock()
	if last := u.pods[pod.UID]; last != requests {
		u.pods[pod.UID], u.total = requests, u.total.Sub(last).Add(requests)
		u.announce()
	}
}

func (u *unhosted) forget(uid types.UID) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if last, counted := u.pods[uid]; counted {
		delete(u.pods, uid)
		u.total = u.total.Sub(last)
		u.announce()
	}
}

func (u *unhosted) announce() {
	u.publish(&podv1.Resources{MilliCpu: u.total.MilliCPU, MemoryBytes: u.total.MemoryBytes, DiskBytes: u.total.DiskBytes, Pods: u.total.Pods})
}
