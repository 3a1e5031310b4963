package pooltest

import (
	corev1 "k8s.io/api/core/v1"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/pool/clusternet"
)

// EmptyNetwork is a cluster with no Services, no policies and no other nodes.
type EmptyNetwork struct{}

// Snapshot is empty, and is never replaced.
func (EmptyNetwork) Snapshot() *clusternet.Snapshot { return &clusternet.Snapshot{} }

// Surroundings is empty, and is never replaced.
func (EmptyNetwork) Surroundings() (*clusternet.Surroundings, <-chan struct{}) {
	return &clusternet.Surroundings{}, nil
}

// PolicyOf restricts no pod.
func (EmptyNetwork) PolicyOf(*corev1.Pod) *podv1.NetworkPolicy { return nil }

// OnPolicyChange never calls back.
func (EmptyNetwork) OnPolicyChange(func(string)) (stop func(), err error) { return func() {}, nil }
