package snapshots

import (
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/internal/pool/copies"
)

func TestASnapshotDeletedWithoutAControllerIsDropped(t *testing.T) {
	withFixture(t, func(t *testing.T, f *fixture) {
		f.runPod("web")
		f.create("s", of("web"))
		id := f.status("s").ID
		f.resign()
		f.delete("s")
		f.elect()
		assert.Empty(t, f.hosts.Holders(id))
		assert.Nil(t, f.Informer.Get(namespace, "s"))
	})
}

func TestAHostThatMissedADeletionDropsItsCopyUnderALaterLeader(t *testing.T) {
	for name, silence := range map[string]func(*fixture){
		"it falls silent":             func(f *fixture) { f.hosts.Stop("a") },
		"the leader has not heard it": func(f *fixture) { f.elect("a") },
	} {
		t.Run(name, func(t *testing.T) {
			withFixture(t, func(t *testing.T, f *fixture) {
				f.runPod("web")
				f.create("s", of("web"))
				f.create("kept", of("web"))
				id := f.status("s").ID
				silence(f)
				f.delete("s")
				assert.Nil(t, f.Informer.Get(namespace, "s"), "a silent host holds up nothing")
				require.Equal(t, []string{"a"}, f.hosts.Holders(id))
				assert.Equal(t, []string{id}, f.listedDrops("a"))

				f.elect("a")
				assert.Equal(t, []string{id}, f.Copies.PendingDrops("a", f.listedDrops("a")), "a new leader keeps the list")
				f.hosts.Start("a")
				settle(time.Second)
				assert.Empty(t, f.hosts.Holders(id))
				assert.Empty(t, f.Copies.PendingDrops("a", f.listedDrops("a")))
				assert.Contains(t, f.hosts.Holders(f.status("kept").ID), "a")
			})
		})
	}
}

func TestTimeWithoutALeaderDoesNotEndTheWaitForCopies(t *testing.T) {
	withFixture(t, func(t *testing.T, f *fixture) {
		f.runPod("web")
		f.create("s", of("web"))
		f.resign()
		f.delete("s")
		settle(time.Hour)
		f.fail("drop", errors.New("input/output error"))
		f.elect()
		assert.NotNil(t, f.Informer.Get(namespace, "s"))
	})
}

func TestDeletingARestoredTwinLeavesTheOriginalsCopies(t *testing.T) {
	withFixture(t, func(t *testing.T, f *fixture) {
		f.runPod("web")
		f.create("s", of("web"))
		twin := f.Informer.Get(namespace, "s").DeepCopy()
		twin.Namespace = "restored"
		_, err := f.client.In(twin.Namespace).Create(t.Context(), twin, metav1.CreateOptions{})
		require.NoError(t, err)
		settle(time.Second)
		require.NoError(t, f.client.In(twin.Namespace).Delete(t.Context(), "s", metav1.DeleteOptions{}))
		settle(time.Second)
		assert.Nil(t, f.Informer.Get(twin.Namespace, "s"))
		assert.Len(t, f.hosts.Holders(twin.Status.ID), 2)
	})
}

func TestNoOrphanPolicyDropsASnapshotOnTheWordOfADamagedRecord(t *testing.T) {
	owners := Owners{
		ListedDrops: func(string) []string { return []string{"listed"} },
		Orphan:      func(*hostv1.SnapshotName, string) bool { return false },
	}
	for id, want := range map[string]copies.Verdict{"listed": copies.Disowned, "other": copies.Orphaned} {
		verdict, err := owners.Judge(t.Context(), &hostv1.SnapshotName{Id: id}, "a")
		require.NoError(t, err)
		assert.Equal(t, want, verdict, id)
	}
}

func TestACopyThatASilentHostHasNotReportedIsListedToo(t *testing.T) {
	withFixture(t, func(t *testing.T, f *fixture) {
		f.runPod("web")
		f.create("s", of("web"))
		id := f.status("s").ID
		require.NotContains(t, f.hosts.Holders(id), "c")
		f.hosts.Stop("c")
		f.delete("s")
		assert.Equal(t, []string{id}, f.listedDrops("c"))
	})
}

func TestAHostThatCannotDropDelaysADeletionAndDoesNotWedgeIt(t *testing.T) {
	withFixture(t, func(t *testing.T, f *fixture) {
		f.runPod("web")
		f.create("s", of("web"))
		f.fail("drop", errors.New("input/output error"))
		f.delete("s")
		settle(deletionPatience / 2)
		assert.NotNil(t, f.Informer.Get(namespace, "s"))
		settle(deletionPatience)
		assert.Nil(t, f.Informer.Get(namespace, "s"))
	})
}
