package scheduler

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// Reason is why one host cannot take a pod.
type Reason string

// The reasons that Place gives.
const (
	NotReady          Reason = "NotReady"
	Cordoned          Reason = "Cordoned"
	WrongArchitecture Reason = "WrongArchitecture"
	WrongAccelerator  Reason = "WrongAccelerator"
	WrongCPU          Reason = "WrongCPU"
	WrongCounterRate  Reason = "WrongCounterRate"
	SelectorMismatch  Reason = "SelectorMismatch"
	NoTopologyLabel   Reason = "NoTopologyLabel"
	AffinityUnmet     Reason = "AffinityUnmet"
	AntiAffinity      Reason = "AntiAffinity"
	Skewed            Reason = "Skewed"
	KeptForAnother    Reason = "KeptForAnother"
	NoMemory          Reason = "NoMemory"
	NoCPU             Reason = "NoCPU"
	NoDisk            Reason = "NoDisk"
	TooManyPods       Reason = "TooManyPods"
	Refused           Reason = "Refused"
)

// LacksRoom reports whether the host would do if enough pods left it.
func (r Reason) LacksRoom() bool {
	return r == NoMemory || r == NoCPU || r == NoDisk || r == TooManyPods
}

var phrases = map[Reason]struct{ one, many string }{
	NotReady:          {"is not ready", "are not ready"},
	Cordoned:          {"is cordoned", "are cordoned"},
	WrongArchitecture: {"has another architecture", "have another architecture"},
	WrongAccelerator:  {"has another accelerator than the snapshot", "have another accelerator than the snapshot"},
	WrongCPU:          {"has another CPU model than the snapshot", "have another CPU model than the snapshot"},
	WrongCounterRate:  {"has another TSC rate than the snapshot", "have another TSC rate than the snapshot"},
	SelectorMismatch:  {"does not match the host selector", "do not match the host selector"},
	NoTopologyLabel:   {"lacks the label of a topology key", "lack the label of a topology key"},
	AffinityUnmet:     {"does not meet pod affinity", "do not meet pod affinity"},
	AntiAffinity:      {"is ruled out by pod anti-affinity", "are ruled out by pod anti-affinity"},
	Skewed:            {"would break the topology spread", "would break the topology spread"},
	KeptForAnother:    {"keeps its room for a waiting pod", "keep their room for waiting pods"},
	NoMemory:          {"lacks memory", "lack memory"},
	NoCPU:             {"lacks CPU", "lack CPU"},
	NoDisk:            {"lacks disk", "lack disk"},
	TooManyPods:       {"has too many pods", "have too many pods"},
	Refused:           {"refused the pod", "refused the pod"},
}

// Unschedulable says that no host can take a pod.
type Unschedulable struct {
	// Reasons has an entry for each host, by name.
	Reasons map[string]Reason
}

// Error counts the hosts by reason, commonest first: "0/3 hosts: 2 lack memory, 1 is cordoned".
func (u *Unschedulable) Error() string {
	if len(u.Reasons) == 0 {
		return "0/0 hosts: the pool has no hosts"
	}
	counts := map[Reason]int{}
	for _, reason := range u.Reasons {
		counts[reason]++
	}
	commonestFirst := func(a, b Reason) int { return cmp.Or(counts[b]-counts[a], cmp.Compare(a, b)) }
	var parts []string
	for _, reason := range slices.SortedFunc(maps.Keys(counts), commonestFirst) {
		phrase := phrases[reason].many
		if counts[reason] == 1 {
			phrase = phrases[reason].one
		}
		parts = append(parts, fmt.Sprintf("%d %s", counts[reason], phrase))
	}
	return fmt.Sprintf("0/%d hosts: %s", len(u.Reasons), strings.Join(parts, ", "))
}
