package hosts

import (
	"slices"

	"k8s.io/apimachinery/pkg/types"

	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/pool/moves"
)

// askForMoves brings the board in line with a host's spec.moves.
func (k *Keeper) askForMoves(host *v1alpha1.VMHost) {
	var requested, before []types.UID
	for key, request := range host.Spec.Moves {
		uid := types.UID(key)
		if claim := k.Ledger.Pod(uid, "").Claim; claim.Host == host.Name && claim.Generation == uint64(request.Generation) {
			k.Moves.Ask(uid, moves.Request{Cause: moves.Operator, From: host.Name, To: request.To})
			requested = append(requested, uid)
		}
	}
	k.note(host.Name, func(n *notes) { before, n.requested = n.requested, requested })
	for _, uid := range before {
		// One that has left may be asked to leave its new host too.
		if !slices.Contains(requested, uid) && k.Ledger.Pod(uid, "").Claim.Host == host.Name {
			k.Moves.Withdraw(uid, moves.Operator)
		}
	}
}
