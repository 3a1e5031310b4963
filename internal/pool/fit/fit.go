// Package fit turns a pod into what the scheduler needs to know of it.
package fit

import (
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/vmpool/vmpool/kubelet/podspec"
	"github.com/vmpool/vmpool/scheduler"
)

// Requester holds the pool's settings that bear on a request.
type Requester struct {
	Sizing podspec.Sizing
	// NodeLabels are those of the pool's Node. Under their keys the whole pool is one domain, and
	// kube-scheduler has had the last word.
	NodeLabels map[string]string
	// NamespaceLabels, if set, returns the labels of a namespace.
	NamespaceLabels func(name string) map[string]string
}

// Waiter is a pod of the Node that no host can take now.
type Waiter struct {
	UID     types.UID
	Request scheduler.Request
	// Since is when it began to wait, in this term.
	Since time.Time
}

// Request returns what a pod, bound or not, needs of a host. The platform and holders of a snapshot
// and the hosts to exclude are the caller's to add. With an error, the request lacks the host
// selector or the rules that could not be read.
func (r Requester) Request(pod *corev1.Pod) (scheduler.Request, error) {
	selector, err := podspec.HostSelector(pod)
	described, rulesErr := r.Pod(pod)
	if err != nil {
		selector = nil
	} else {
		err = rulesErr
	}
	return scheduler.Request{
		Resources:    scheduler.ResourcesOf(podspec.Size(pod, r.Sizing).GetCharge()),
		Architecture: requiredArchitecture(pod, r.NodeLabels[corev1.LabelArchStable]),
		Selector:     selector,
		Images:       podspec.Images(pod),
		Pod:          described,
	}, err
}

// Pod returns a pod as its neighbours see it. With an error, it lacks the rules that could not be read.
func (r Requester) Pod(pod *corev1.Pod) (*scheduler.Pod, error) {
	described := &scheduler.Pod{
		UID: string(pod.UID), Namespace: pod.Namespace, Labels: pod.Labels,
		Priority: ptr.Deref(pod.Spec.Priority, 0), Terminating: pod.DeletionTimestamp != nil,
	}
	if r.NamespaceLabels != nil {
		described.NamespaceLabels = r.NamespaceLabels(pod.Namespace)
	}
	var err error
	described.Rules, err = rulesOf(pod, r.NodeLabels)
	return described, err
}

// requiredArchitecture is empty for a pod that does not care. One that does was bound to the Node
// for the architecture on its label, so it must get that on its host too.
func requiredArchitecture(pod *corev1.Pod, ofNode string) string {
	if wanted, ok := pod.Spec.NodeSelector[corev1.LabelArchStable]; ok {
		return wanted
	}
	for _, term := range RequiredNodeTerms(&pod.Spec) {
		for _, requirement := range term.MatchExpressions {
			if requirement.Key == corev1.LabelArchStable {
				return ofNode
			}
		}
	}
	return ""
}

// RequiredNodeTerms returns the terms of a pod's required node affinity.
func RequiredNodeTerms(spec *corev1.PodSpec) []corev1.NodeSelectorTerm {
	if spec.Affinity == nil || spec.Affinity.NodeAffinity == nil || spec.Affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution == nil {
		return nil
	}
	return spec.Affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution.NodeSelectorTerms
}
