package scheduler

import (
	"slices"

	"k8s.io/apimachinery/pkg/labels"
)

// Pod is what the placement of one pod and that of others know of each other. It is never changed
// once it is in use.
type Pod struct {
	UID       string
	Namespace string
	Labels    map[string]string
	// NamespaceLabels are what a term's namespace selector sees.
	NamespaceLabels map[string]string
	Priority        int32
	// Terminating pods do not count towards a spread.
	Terminating bool
	Rules       Rules
}

// Rules are a pod's affinity, anti-affinity and topology spread, as in Kubernetes. Their keys are
// labels of hosts, and kubernetes.io/hostname is a host's name.
type Rules struct {
	Affinity, AntiAffinity []Term
	Preferred              []Preference
	Spreads                []SpreadRule
}

// IsZero reports whether there are no rules.
func (r Rules) IsZero() bool {
	return len(r.Affinity)+len(r.AntiAffinity)+len(r.Preferred)+len(r.Spreads) == 0
}

// Term stands for some pods, and for the hosts that share a label's value with theirs.
type Term struct {
	Key  string
	Pods labels.Selector
	// A pod must be in one of Namespaces, or in one that NamespaceSelector, if set, matches.
	Namespaces        []string
	NamespaceSelector labels.Selector
}

func (t *Term) matches(pod *Pod) bool {
	inScope := slices.Contains(t.Namespaces, pod.Namespace) ||
		t.NamespaceSelector != nil && t.NamespaceSelector.Matches(labels.Set(pod.NamespaceLabels))
	return inScope && t.Pods != nil && t.Pods.Matches(labels.Set(pod.Labels))
}

// Preference draws a pod towards those of its term, or away from them if Weight is negative.
type Preference struct {
	Term
	Weight int64
}

// SpreadRule keeps the pods of its term even over the values of the term's key. A value that only
// cordoned hosts have does not count, or a drain could never end.
type SpreadRule struct {
	Term
	MaxSkew int
	// With fewer values than MinDomains, the emptiest counts as having no pod.
	MinDomains int
	// Required is false for a rule that is only a preference.
	Required bool
	// AnyHost counts the hosts that the request's selector or architecture rule out.
	AnyHost bool
	// ReadyOnly leaves out the hosts that are not ready.
	ReadyOnly bool
}

// Keep is room on a host that only one waiting pod, or a pod of higher priority, may take.
type Keep struct {
	For       *Pod
	Resources Resources
}

// against returns the room that a pod may not use.
func (k Keep) against(pod *Pod) Resources {
	if k.For == nil || pod != nil && (pod.UID == k.For.UID || pod.Priority > k.For.Priority) {
		return Resources{}
	}
	return k.Resources
}

// SetPods replaces the host's pods.
func (h *Host) SetPods(pods []*Pod) {
	h.Pods, h.Ruleless = pods, !slices.ContainsFunc(pods, func(pod *Pod) bool { return !pod.Rules.IsZero() })
}

// With returns the host as it would be with the pod on it.
func (h Host) With(request Request) Host {
	h.Used = h.Used.Add(request.Resources)
	if request.Pod != nil {
		h.SetPods(append(slices.Clip(h.Pods), request.Pod))
		if h.Kept.For != nil && h.Kept.For.UID == request.Pod.UID {
			h.Kept = Keep{}
		}
	}
	return h
}

// Without returns the host as it would be once a pod that is on it has left.
func (h Host) Without(request Request) Host {
	h.Used = h.Used.Sub(request.Resources)
	if request.Pod != nil {
		h.Pods = slices.DeleteFunc(slices.Clone(h.Pods), func(pod *Pod) bool { return pod.UID == request.Pod.UID })
	}
	return h
}
