// Package placement reads and writes the records of where a pod runs and whether it sleeps, which
// live in its status.
package placement

import (
	"fmt"
	"net/netip"
	"regexp"
	"strconv"

	corev1 "k8s.io/api/core/v1"

	"github.com/vmpool/vmpool/api"
)

// Placement is one decision to run a pod on a host.
type Placement struct {
	Host string
	// Generation counts the pod's placements from one.
	Generation uint64
	Address    netip.Addr
}

// Placed is false for a pod that has no host. Generation is then that of its last placement.
func (p Placement) Placed() bool { return p.Host != "" }

// reasonPlaced is also the format's version: a record in another form must have another reason.
const reasonPlaced = "Placed"

var (
	placedMessage    = regexp.MustCompile(`^host (\S+), generation ([1-9][0-9]{0,17})$`)
	withdrawnMessage = regexp.MustCompile(` \(generation ([1-9][0-9]{0,17}) was withdrawn\)$`)
)

// Of reads a pod's placement. It never looks at the host annotation, which any user can write.
func Of(pod *corev1.Pod) (Placement, error) {
	condition := ConditionOf(pod)
	if condition == nil {
		return Placement{}, nil
	}
	if condition.Status == corev1.ConditionFalse {
		if match := withdrawnMessage.FindStringSubmatch(condition.Message); match != nil {
			return Placement{Generation: number(match[1])}, nil
		}
		return Placement{}, nil
	}
	match := placedMessage.FindStringSubmatch(condition.Message)
	if condition.Status != corev1.ConditionTrue || condition.Reason != reasonPlaced || match == nil {
		return Placement{}, fmt.Errorf("this version cannot read the condition %s (%s: %q)", api.ConditionPlaced, condition.Reason, condition.Message)
	}
	address, err := netip.ParseAddr(pod.Status.PodIP)
	if err != nil || !address.Is4() {
		return Placement{}, fmt.Errorf("the pod is placed on %s, but its podIP %q is no IPv4 address", match[1], pod.Status.PodIP)
	}
	return Placement{Host: match[1], Generation: number(match[2]), Address: address}, nil
}

// number reads digits that a pattern has already bounded.
func number(digits string) uint64 {
	value, _ := strconv.ParseUint(digits, 10, 64)
	return value
}

// ConditionOf returns the pod's Placed condition, or nil.
func ConditionOf(pod *corev1.Pod) *corev1.PodCondition { return conditionOf(pod, api.ConditionPlaced) }

func conditionOf(pod *corev1.Pod, kind corev1.PodConditionType) *corev1.PodCondition {
	for i := range pod.Status.Conditions {
		if pod.Status.Conditions[i].Type == kind {
			return &pod.Status.Conditions[i]
		}
	}
	return nil
}

// Condition records the host and the generation. The address goes into podIP, in the same write.
func (p Placement) Condition() corev1.PodCondition {
	return corev1.PodCondition{
		Type: api.ConditionPlaced, Status: corev1.ConditionTrue, Reason: reasonPlaced,
		Message: fmt.Sprintf("host %s, generation %d", p.Host, p.Generation),
	}
}

// Unplaced says why a pod has no host. It keeps the last generation, so that the next is higher.
func Unplaced(lastGeneration uint64, reason, message string) corev1.PodCondition {
	if lastGeneration > 0 {
		message += fmt.Sprintf(" (generation %d was withdrawn)", lastGeneration)
	} else if withdrawnMessage.MatchString(message) {
		message += "." // It may quote a user.
	}
	return corev1.PodCondition{Type: api.ConditionPlaced, Status: corev1.ConditionFalse, Reason: reason, Message: message}
}
