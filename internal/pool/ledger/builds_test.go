package ledger

import (
	"testing"

	"github.com/stretchr/testify/assert"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
)

func TestBuildsCountEachPodAndSnapshotOnce(t *testing.T) {
	old, current := &snapshotv1.Build{Bundle: "old"}, &snapshotv1.Build{Bundle: "current"}
	on := func(uid string, build *snapshotv1.Build) *hostv1.PodReport {
		pod := report(uid, 1)
		pod.Build = build
		return pod
	}
	saved := func(owner string, kind hostv1.SnapshotName_OwnerKind) *hostv1.SnapshotReport {
		return &hostv1.SnapshotReport{Name: &hostv1.SnapshotName{Id: "s-" + owner, OwnerKind: kind, OwnerUid: owner}, Origin: &snapshotv1.Origin{Build: old}}
	}
	snapshots := []*hostv1.SnapshotReport{
		saved("asleep", hostv1.SnapshotName_OWNER_KIND_POD), saved("woken", hostv1.SnapshotName_OWNER_KIND_POD), saved("base", hostv1.SnapshotName_OWNER_KIND_VM_SNAPSHOT),
	}
	l := newLedger(t, "10.0.0.0/16")
	a, b := connect(l, "a", 9, on("woken", old), on("new", current), on("starting", nil)), connect(l, "b", 9, on("other", old))
	assert.Zero(t, l.Outdated("a"), "a host that has yet to name its build")

	a.Observe(&hostv1.WatchResponse{Info: &hostv1.HostInfo{Build: current}, Snapshots: snapshots})
	b.Observe(&hostv1.WatchResponse{Info: &hostv1.HostInfo{Build: old}, Snapshots: snapshots})
	assert.Equal(t, []int{1, 0, 0}, []int{l.Outdated("a"), l.Outdated("b"), l.Outdated("absent")})
	assert.Equal(t, map[string]*BuildUse{
		old.Text():     {Hosts: 1, Running: 2, Outdated: 1, Hibernated: 1, VMSnapshots: 1},
		current.Text(): {Hosts: 1, Running: 1},
	}, l.Builds())
}
