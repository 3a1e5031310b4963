// Package scheduler chooses a host for a pod. It does no I/O and reads no clock.
package scheduler

import (
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/labels"
)

// Policy says which of the hosts that fit is best.
type Policy string

const (
	// Spread prefers the emptiest host, so that losing one hurts least.
	Spread Policy = "spread"
	// Pack prefers the fullest host, so that others can be emptied and removed.
	Pack Policy = "pack"
)

// ParsePolicy reads a policy's name.
func ParsePolicy(name string) (Policy, error) {
	if policy := Policy(name); policy == Spread || policy == Pack {
		return policy, nil
	}
	return "", fmt.Errorf("unknown placement policy %q: use %q or %q", name, Spread, Pack)
}

// Host is what placement knows of one host.
type Host struct {
	Name         string
	Architecture string
	// Labels is nil while a host that is not ready has yet to say what they are.
	Labels   map[string]string
	Platform Platform
	// Offered has the host's overcommit ratios applied.
	Offered Resources
	// Used includes the caller's reservations.
	Used     Resources
	Ready    bool
	Cordoned bool
	// Images holds the normalised references of the images that the host has cached.
	Images map[string]bool
	// Pods are those that are on the host or reserved there.
	Pods []*Pod
	// Ruleless promises that none of Pods has rules, so that placing a pod without any need not look at
	// them. SetPods keeps it true to them.
	Ruleless bool
	Kept     Keep
}

// Request is what a pod needs of a host.
type Request struct {
	Resources Resources
	// Architecture is empty when any will do.
	Architecture string
	// Selector is nil when any host will do.
	Selector labels.Selector
	// Images are normalised references.
	Images []string
	// Exclude names the hosts that have just refused this pod.
	Exclude []string
	// Platform is that of the snapshot that the pod starts from, and zero for a pod that boots.
	Platform Platform
	// Holders names the hosts that have that snapshot. Only the pod's own preferences count for more.
	Holders []string
	// Pod is nil for a pod that has no rules and meets none. It never counts against itself, so it
	// may be on one of the hosts already.
	Pod *Pod
}

// Place returns the name of the best host for the request. When none fits, the error is an
// *Unschedulable. The order of hosts does not change the answer. Rules are judged over all of
// them, so leave a host out with Exclude and not by omitting it.
func Place(hosts []Host, request Request, policy Policy) (string, error) {
	var best candidate
	t := survey(hosts, &request)
	for i := range hosts {
		host := &hosts[i]
		next := candidate{
			host: host, preference: t.preference(host),
			holds: slices.Contains(request.Holders, host.Name), score: score(host, &request.Resources, policy == Pack),
		}
		// Few hosts beat the best so far, and rating one costs less than checking it.
		if (best.host == nil || next.beats(&best, request.Images)) && misfit(host, &request, t) == "" {
			next.cached = cached(host, request.Images)
			best = next
		}
	}
	if best.host == nil {
		return "", &Unschedulable{Reasons: misfits(hosts, &request, t)}
	}
	return best.host.Name, nil
}

// Misfits returns why each host cannot take the pod, by name. It leaves out those that can.
func Misfits(hosts []Host, request Request) map[string]Reason {
	return misfits(hosts, &request, survey(hosts, &request))
}

func misfits(hosts []Host, request *Request, t *topology) map[string]Reason {
	reasons := make(map[string]Reason, len(hosts))
	for i := range hosts {
		if reason := misfit(&hosts[i], request, t); reason != "" {
			reasons[hosts[i].Name] = reason
		}
	}
	return reasons
}

// misfit returns the first reason for which the host cannot take the pod. Reasons that waiting
// will not cure come first, then the other pods' places, and then lack of room.
func misfit(host *Host, request *Request, t *topology) Reason {
	switch {
	case !host.Ready:
		return NotReady
	case host.Cordoned:
		return Cordoned
	}
	if reason := unsuited(host, request); reason != "" {
		return reason
	}
	if request.Platform != (Platform{}) {
		if reason := host.Platform.Refuses(request.Platform); reason != "" {
			return reason
		}
	}
	if reason := t.refuses(host); reason != "" {
		return reason
	}
	free := host.Offered.Sub(host.Used)
	if reason := free.Lacks(request.Resources); reason != "" {
		return reason
	}
	if free.Sub(host.Kept.against(request.Pod)).Lacks(request.Resources) != "" {
		return KeptForAnother
	}
	if slices.Contains(request.Exclude, host.Name) {
		return Refused
	}
	return ""
}

// unsuited returns why the pod itself rules the host out.
func unsuited(host *Host, request *Request) Reason {
	switch {
	case request.Architecture != "" && request.Architecture != host.Architecture:
		return WrongArchitecture
	case request.Selector != nil && !request.Selector.Matches(labels.Set(host.Labels)):
		return SelectorMismatch
	}
	return ""
}

type candidate struct {
	host       *Host
	preference int64
	holds      bool
	score      float64
	// cached counts the request's images that the host has. It is set only for the best so far.
	cached int
}

func (c *candidate) beats(other *candidate, images []string) bool {
	if c.preference != other.preference {
		return c.preference > other.preference
	}
	if c.holds != other.holds {
		return c.holds
	}
	if c.score != other.score {
		return c.score > other.score
	}
	if c.host.Name < other.host.Name {
		return cached(c.host, images) >= other.cached
	}
	return other.cached < len(images) && cached(c.host, images) > other.cached
}

// score rates how full the host would be with the pod on it. Higher is better.
func score(host *Host, need *Resources, pack bool) float64 {
	fullness := share(host.Used.MilliCPU+need.MilliCPU, host.Offered.MilliCPU) + share(host.Used.MemoryBytes+need.MemoryBytes, host.Offered.MemoryBytes)
	if pack {
		return fullness
	}
	return -fullness
}

func share(used, offered int64) float64 {
	return float64(used) / float64(max(offered, 1))
}

func cached(host *Host, images []string) (count int) {
	for _, image := range images {
		if host.Images[image] {
			count++
		}
	}
	return count
}
