// Package autoscale works out how many hosts a pool needs, and drives the object that makes its machines.
package autoscale

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/validation"
)

const (
	clusterAPIGroup = "cluster.x-k8s.io"
	maxHeadroom     = 90
)

// Target is an object with a scale subresource. The zero value is none.
type Target struct {
	Resource schema.GroupResource
	// Namespace is empty for a cluster-wide object.
	Namespace, Name string
}

// ParseTarget reads RESOURCE.GROUP/NAMESPACE/NAME, or RESOURCE.GROUP/NAME. Empty text is no target.
func ParseTarget(text string) (Target, error) {
	if text == "" {
		return Target{}, nil
	}
	parts := strings.Split(text, "/")
	target := Target{Resource: schema.ParseGroupResource(parts[0]), Name: parts[len(parts)-1]}
	invalid := func(part string) bool { return len(validation.IsDNS1123Subdomain(part)) > 0 }
	if len(parts) < 2 || len(parts) > 3 || target.Resource.Group == "" || slices.ContainsFunc(parts, invalid) {
		return Target{}, fmt.Errorf("%q is not RESOURCE.GROUP/NAMESPACE/NAME, such as machinedeployments.%s/default/hosts", text, clusterAPIGroup)
	}
	if len(parts) == 3 {
		target.Namespace = parts[1]
	}
	return target, nil
}

func (t Target) String() string {
	if t.Namespace == "" {
		return fmt.Sprintf("%s/%s", t.Resource, t.Name)
	}
	return fmt.Sprintf("%s/%s/%s", t.Resource, t.Namespace, t.Name)
}

// Removal is how a target is made to remove the drained host's machine, and no other.
type Removal string

const (
	// Auto chooses by the target's resource.
	Auto Removal = "auto"
	// ByMachine sets Cluster API's delete-machine annotation.
	ByMachine Removal = "machine"
	// ByOrdinal drains only the host with the highest ordinal, as in a StatefulSet.
	ByOrdinal Removal = "ordinal"
	// ByAnnotation relies on the target's controller to remove the host whose VMHost is marked.
	ByAnnotation Removal = "annotation"
	// Never only grows the target.
	Never Removal = "never"
)

// ParseRemoval reads a removal's name.
func ParseRemoval(name string) (Removal, error) {
	if removal := Removal(name); slices.Contains([]Removal{Auto, ByMachine, ByOrdinal, ByAnnotation, Never}, removal) {
		return removal, nil
	}
	return "", fmt.Errorf("unknown way to remove a host %q: use auto, machine, ordinal, annotation or never", name)
}

// Settings are the operator's.
type Settings struct {
	Target  Target
	Removal Removal
	// Members selects the target's hosts by their labels, where its machines cannot be listed. Nil selects all.
	Members labels.Selector
	// Min and Max bound the target's replicas. A Max of zero is no bound, and takes no target.
	Min, Max int
	// Headroom is the percentage of each resource that is kept free.
	Headroom int
	// Hold is how long a host must have been needless before it is drained.
	Hold time.Duration
	// JoinTimeout is how long a machine may take to become a host, and a host to be drained or to go.
	JoinTimeout time.Duration
}

func (s Settings) hasTarget() bool { return s.Target != Target{} }

func (s Settings) removal() Removal {
	switch resource := s.Target.Resource; {
	case s.Removal != Auto && s.Removal != "":
		return s.Removal
	case resource.Group == clusterAPIGroup && (resource.Resource == "machinedeployments" || resource.Resource == "machinesets"):
		return ByMachine
	case resource.Resource == "statefulsets":
		return ByOrdinal
	}
	return Never
}

// Check reports every setting that cannot work.
func (s Settings) Check() error {
	var problems []error
	require := func(ok bool, format string, args ...any) {
		if !ok {
			problems = append(problems, fmt.Errorf(format, args...))
		}
	}
	require(s.Min >= 0 && s.Max >= 0, "the least and the most hosts must not be negative")
	require(s.Max <= 0 || s.Min <= s.Max, "the least hosts, %d, are more than the most, %d", s.Min, s.Max)
	require(s.Max != 0 || !s.hasTarget(), "autoscaling %s needs a limit: set the most hosts", s.Target)
	require(s.Headroom >= 0 && s.Headroom <= maxHeadroom, "the headroom must be from 0 to %d percent, not %d", maxHeadroom, s.Headroom)
	require(s.Hold >= 0, "the hold before scaling in must not be negative")
	require(s.JoinTimeout > 0 || !s.hasTarget(), "the join timeout must be above zero")
	require(s.removal() != ByMachine || s.Target.Namespace != "", "removing Machines needs a target in a namespace")
	return errors.Join(problems...)
}
