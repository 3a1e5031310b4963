package scheduler

import (
	"maps"
	"slices"
)

const (
	hostnameKey = "kubernetes.io/hostname"
	// spreadWeight is what each pod in a domain costs under a spread that is not required. It is the
	// most that a preference may weigh.
	spreadWeight = 100
)

// domain is the hosts that have one value of one label.
type domain struct{ key, value string }

func (h *Host) domain(key string) (domain, bool) {
	if key == hostnameKey {
		return domain{key, h.Name}, true
	}
	value, ok := h.Labels[key]
	return domain{key, value}, ok
}

// topology is what the pods on all the hosts mean for one request.
type topology struct {
	rules Rules
	// barred has the domains that anti-affinity rules out, the pod's own or another's.
	barred map[domain]bool
	// unsure has the keys under which a host of unknown labels bars its domain, whichever that is.
	unsure map[string]bool
	// joined has the domains with a pod that meets every term of the affinity.
	joined map[domain]bool
	// founds is set for the first of a group of pods that want each other, which may go anywhere.
	founds  bool
	liking  map[domain]int64
	spreads []spread
}

type spread struct {
	*SpreadRule
	counts map[domain]int
	// least and most are of the counts, and self is 1 if the pod itself would be counted.
	least, most, self int
}

func survey(hosts []Host, request *Request) *topology {
	t, pod := &topology{}, request.Pod
	if pod == nil {
		return t
	}
	t.rules = pod.Rules
	t.barred, t.unsure, t.joined, t.liking = map[domain]bool{}, map[string]bool{}, map[domain]bool{}, map[domain]int64{}
	var own *Host
	var joinable []*Host
	ruleless := t.rules.IsZero()
	for i := range hosts {
		host := &hosts[i]
		if ruleless && host.Ruleless {
			continue
		}
		for _, other := range host.Pods {
			switch {
			case other.UID == pod.UID:
				own = host
			case !ruleless || !other.Rules.IsZero():
				t.note(host, pod, other)
				t.note(host, other, pod)
				if matchesAll(t.rules.Affinity, other) {
					joinable = append(joinable, host)
				}
			}
		}
	}
	for _, host := range joinable {
		for _, term := range t.rules.Affinity {
			if d, ok := host.domain(term.Key); ok {
				t.joined[d] = true
			}
		}
	}
	// A group that has to leave its hosts would otherwise hold itself there: one must go first.
	leaving := own != nil && own.Cordoned
	t.founds = matchesAll(t.rules.Affinity, pod) && !slices.ContainsFunc(joinable, func(host *Host) bool { return !leaving || !host.Cordoned })
	for i := range t.rules.Spreads {
		t.spreads = append(t.spreads, countSpread(hosts, request, &t.rules.Spreads[i]))
	}
	return t
}

// Anchors returns the UIDs of the pods on a host that meet another pod's required affinity.
func Anchors(hosts []Host, name string) map[string]bool {
	at := slices.IndexFunc(hosts, func(host Host) bool { return host.Name == name })
	if at < 0 {
		return nil
	}
	anchors, home := map[string]bool{}, &hosts[at]
	for i := range hosts {
		near := func(term Term) bool {
			theirs, _ := hosts[i].domain(term.Key)
			ours, labelled := home.domain(term.Key)
			return labelled && ours == theirs
		}
		for _, other := range hosts[i].Pods {
			if other.Terminating || !slices.ContainsFunc(other.Rules.Affinity, near) {
				continue
			}
			for _, pod := range home.Pods {
				if pod.UID != other.UID && matchesAll(other.Rules.Affinity, pod) {
					anchors[pod.UID] = true
				}
			}
		}
	}
	return anchors
}

func matchesAll(terms []Term, pod *Pod) bool {
	for i := range terms {
		if !terms[i].matches(pod) {
			return false
		}
	}
	return len(terms) > 0
}

// note applies one pod's anti-affinity and preferences to another, where one of the two is on host.
func (t *topology) note(host *Host, owner, subject *Pod) {
	for i := range owner.Rules.AntiAffinity {
		term := &owner.Rules.AntiAffinity[i]
		if !term.matches(subject) {
			continue
		}
		if d, ok := host.domain(term.Key); ok {
			t.barred[d] = true
		} else if host.Labels == nil && !host.Ready {
			t.unsure[term.Key] = true
		}
	}
	for i := range owner.Rules.Preferred {
		preference := &owner.Rules.Preferred[i]
		if d, ok := host.domain(preference.Key); ok && preference.matches(subject) {
			t.liking[d] += preference.Weight
		}
	}
}

func countSpread(hosts []Host, request *Request, rule *SpreadRule) spread {
	s := spread{SpreadRule: rule, counts: map[domain]int{}}
	if rule.matches(request.Pod) {
		s.self = 1
	}
	open := map[domain]bool{}
	for i := range hosts {
		host := &hosts[i]
		d, labelled := host.domain(rule.Key)
		if !labelled || rule.ReadyOnly && !host.Ready ||
			!rule.AnyHost && unsuited(host, request) != "" || rule.Required && lacksSpreadKey(host, request.Pod) {
			continue
		}
		count := s.counts[d]
		for _, other := range host.Pods {
			if other.UID != request.Pod.UID && !other.Terminating && rule.matches(other) {
				count++
			}
		}
		s.counts[d], s.most, open[d] = count, max(s.most, count), open[d] || !host.Cordoned
	}
	maps.DeleteFunc(s.counts, func(d domain, _ int) bool { return !open[d] })
	if len(s.counts) >= max(rule.MinDomains, 1) {
		s.least = slices.Min(slices.Collect(maps.Values(s.counts)))
	}
	return s
}

func lacksSpreadKey(host *Host, pod *Pod) bool {
	return slices.ContainsFunc(pod.Rules.Spreads, func(rule SpreadRule) bool {
		_, labelled := host.domain(rule.Key)
		return rule.Required && !labelled
	})
}

// refuses returns the first required rule that the pod would break on a host.
func (t *topology) refuses(host *Host) Reason {
	for _, term := range t.rules.Affinity {
		switch d, labelled := host.domain(term.Key); {
		case !labelled:
			return NoTopologyLabel
		case !t.joined[d] && !t.founds:
			return AffinityUnmet
		}
	}
	if len(t.barred)+len(t.unsure) > 0 {
		if t.barred[domain{hostnameKey, host.Name}] {
			return AntiAffinity
		}
		for key, value := range host.Labels {
			if key != hostnameKey && (t.barred[domain{key, value}] || t.unsure[key]) {
				return AntiAffinity
			}
		}
	}
	for _, s := range t.spreads {
		switch d, labelled := host.domain(s.Key); {
		case !s.Required:
		case !labelled:
			return NoTopologyLabel
		case s.counts[d]+s.self-s.least > s.MaxSkew:
			return Skewed
		}
	}
	return ""
}

// preference rates a host by the rules that are not required. Higher is better.
func (t *topology) preference(host *Host) (total int64) {
	if len(t.liking) > 0 {
		total = t.liking[domain{hostnameKey, host.Name}]
		for key, value := range host.Labels {
			if key != hostnameKey {
				total += t.liking[domain{key, value}]
			}
		}
	}
	for _, s := range t.spreads {
		switch d, labelled := host.domain(s.Key); {
		case s.Required:
		case labelled:
			total -= spreadWeight * int64(s.counts[d])
		default:
			total -= spreadWeight * int64(s.most+1)
		}
	}
	return total
}
