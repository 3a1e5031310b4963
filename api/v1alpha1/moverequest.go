package v1alpha1

import "reflect"

// MoveRequest asks for one pod to leave a host while it runs.
type MoveRequest struct {
	// Generation is that of the pod's placement, as in its condition vmpool.io/Placed. The request
	// lapses with that placement, so it does nothing to a pod that has left and come back.
	// +kubebuilder:validation:Minimum=1
	Generation int64 `json:"generation"`
	// To is the only host that will do. Empty means any that fits.
	// +kubebuilder:validation:MaxLength=253
	To string `json:"to,omitempty"`
}

// SameButForMoves reports whether two specs say the same of the host itself.
func (s VMHostSpec) SameButForMoves(other VMHostSpec) bool {
	s.Moves, other.Moves = nil, nil
	return reflect.DeepEqual(s, other)
}
