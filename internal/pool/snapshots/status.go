package snapshots

import (
	"fmt"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/clip"
	"github.com/vmpool/vmpool/internal/pool/copies"
)

// maxMessage bounds what a host or a registry can put into a condition.
const maxMessage = 1024

func setCondition(snapshot *v1alpha1.VMSnapshot, kind string, met bool, reason, message string) {
	condition := metav1.Condition{
		Type: kind, Status: metav1.ConditionFalse, Reason: reason, ObservedGeneration: snapshot.Generation,
		Message: clip.Text(message, maxMessage),
	}
	if met {
		condition.Status = metav1.ConditionTrue
	}
	meta.SetStatusCondition(&snapshot.Status.Conditions, condition)
}

// showCopies keeps the size and origin while no host says them.
func showCopies(status *v1alpha1.VMSnapshotStatus, known copies.Status) {
	if origin := known.Origin; origin != nil {
		status.SizeBytes, status.Summary.Size = known.Bytes, copies.ShortBytes(known.Bytes)
		status.PodName, status.PodUID = origin.GetPodName(), types.UID(origin.GetPodUid())
		status.Build = origin.GetBuild().Text()
		if origin.GetTaken() != nil {
			status.TakenAt = new(metav1.NewTime(origin.GetTaken().AsTime().Truncate(time.Second)))
		}
	}
	status.Hosts, status.Copies, status.WantedCopies = known.Holders, int32(len(known.Holders)), int32(known.Wanted)
	status.Summary.Copies = ""
	if known.Wanted > 0 {
		status.Summary.Copies = fmt.Sprintf("%d/%d", len(known.Holders), known.Wanted)
	}
}

// showSaved describes a snapshot that has its manifest.
func showSaved(snapshot *v1alpha1.VMSnapshot, known copies.Status, hasRegistry bool) {
	showCopies(&snapshot.Status, known)
	ready := func(met bool, reason, message string) {
		setCondition(snapshot, v1alpha1.SnapshotReady, met, reason, message)
	}
	switch held := "Held by " + strings.Join(known.Holders, ", "); {
	case known.Durable && known.Shortfall != "":
		ready(true, reasonReady, held+". There would be more copies, but "+known.Shortfall)
	case known.Durable:
		ready(true, reasonReady, held)
	case len(known.Holders) > 0:
		ready(true, reasonDegraded, held+": "+known.Why)
	case known.Lost:
		ready(false, reasonLost, "No host of the pool has a copy. It comes back only with a host that has one on its disk")
	default:
		ready(false, reasonUnavailable, "No host that answers has a whole copy: "+known.Why)
	}

	if snapshot.Status.Artifact == "" {
		snapshot.Status.Artifact = known.Artifact
	}
	switch {
	case snapshot.Spec.Artifact != "":
		setCondition(snapshot, v1alpha1.SnapshotPushed, true, reasonImported, "It came from the registry")
	case snapshot.Status.Artifact != "":
		setCondition(snapshot, v1alpha1.SnapshotPushed, true, reasonPushed, "The registry has it")
	case !hasRegistry:
		meta.RemoveStatusCondition(&snapshot.Status.Conditions, v1alpha1.SnapshotPushed)
	case known.PushFailure != "":
		setCondition(snapshot, v1alpha1.SnapshotPushed, false, reasonPushFailed, known.PushFailure)
	default:
		setCondition(snapshot, v1alpha1.SnapshotPushed, false, reasonPushing, "It is being pushed to the registry")
	}
}

// expiry returns nil for a snapshot that does not expire. The API server lets no other TTL through.
func expiry(snapshot *v1alpha1.VMSnapshot) *metav1.Time {
	ttl, err := time.ParseDuration(snapshot.Spec.TTL)
	if err != nil || ttl <= 0 {
		return nil
	}
	return new(metav1.NewTime(snapshot.CreationTimestamp.Add(ttl).Truncate(time.Second)))
}
