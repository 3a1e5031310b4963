package placement

import (
	"encoding/json"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/scheduler"
)

// ReasonNoHostFits is the reason of the HostFits condition, and also its format's version.
const ReasonNoHostFits = "NoHostFits"

// namedPerReason keeps the waiting pods of a large pool small.
const namedPerReason = 50

// Misfits is the record in a pod's HostFits condition. It is for people: the pool never reads it.
type Misfits struct {
	// MilliCPU, MemoryBytes and DiskBytes are what the pod's VM would be charged.
	MilliCPU    int64                         `json:"milliCPU"`
	MemoryBytes int64                         `json:"memoryBytes"`
	DiskBytes   int64                         `json:"diskBytes"`
	Hosts       map[scheduler.Reason][]string `json:"hosts"`
	// Unnamed counts the hosts that Hosts leaves out.
	Unnamed map[scheduler.Reason]int `json:"unnamed,omitempty"`
}

// NewMisfits groups hosts by their reasons.
func NewMisfits(need scheduler.Resources, reasons map[string]scheduler.Reason) Misfits {
	m := Misfits{
		MilliCPU: need.MilliCPU, MemoryBytes: need.MemoryBytes, DiskBytes: need.DiskBytes,
		Hosts: map[scheduler.Reason][]string{}, Unnamed: map[scheduler.Reason]int{},
	}
	for host, reason := range reasons {
		m.Hosts[reason] = append(m.Hosts[reason], host)
	}
	for reason, hosts := range m.Hosts {
		if slices.Sort(hosts); len(hosts) > namedPerReason {
			m.Hosts[reason], m.Unnamed[reason] = hosts[:namedPerReason], len(hosts)-namedPerReason
		}
	}
	return m
}

// Condition writes the record.
func (m Misfits) Condition() corev1.PodCondition {
	message, _ := json.Marshal(m) // Strings and numbers always encode.
	return corev1.PodCondition{Type: api.ConditionHostFits, Status: corev1.ConditionFalse, Reason: ReasonNoHostFits, Message: string(message)}
}

// MisfitsOf reads a pod's record, and returns nil if it has none.
func MisfitsOf(pod *corev1.Pod) (*Misfits, error) {
	condition := conditionOf(pod, api.ConditionHostFits)
	if condition == nil {
		return nil, nil
	}
	var m Misfits
	if condition.Reason != ReasonNoHostFits || json.Unmarshal([]byte(condition.Message), &m) != nil {
		return nil, fmt.Errorf("this version cannot read the condition %s (%s: %q)", api.ConditionHostFits, condition.Reason, condition.Message)
	}
	return &m, nil
}
