package feed

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

func newFeed() *Feed {
	f := New(100, func() *hostv1.Capacity { return &hostv1.Capacity{} })
	f.SetInfo(&hostv1.HostInfo{Name: "host-1"})
	return f
}

// watch returns pages that the feed can send only as fast as the test takes them.
func watch(ctx context.Context, f *Feed) <-chan *hostv1.WatchResponse {
	pages := make(chan *hostv1.WatchResponse)
	go func() {
		_ = f.Watch(ctx, func(page *hostv1.WatchResponse) error {
			select {
			case pages <- page:
			case <-ctx.Done():
			}
			return nil
		})
	}()
	synctest.Wait()
	return pages
}

func TestTheInventoryComesInPagesAndThenHeartbeats(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFeed()
		for i := range 100 {
			f.Put(&hostv1.PodReport{Uid: fmt.Sprint(i), Status: &podv1.Status{Message: strings.Repeat("x", 100_000)}})
		}
		pages := watch(t.Context(), f)
		page := <-pages
		assert.Equal(t, "host-1", page.Info.GetName())
		seen := len(page.Pods)
		for !page.InventoryComplete {
			page = <-pages
			require.Less(t, proto.Size(page), 1<<20)
			seen += len(page.Pods)
		}
		assert.Equal(t, 100, seen)

		began := time.Now()
		page = <-pages
		assert.Equal(t, heartbeat, time.Since(began))
		assert.True(t, proto.Equal(&hostv1.WatchResponse{Capacity: &hostv1.Capacity{}}, page))
	})
}

func TestASlowReaderGetsOnlyTheNewestAndBlocksNobody(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFeed()
		pages := watch(t.Context(), f)
		for i := range uint64(5000) {
			f.Put(&hostv1.PodReport{Uid: "kept", Generation: i})
			f.Put(&hostv1.PodReport{Uid: "kept", Generation: i})
			f.Event(&hostv1.PodEvent{Uid: fmt.Sprint(i)})
		}
		f.Put(&hostv1.PodReport{Uid: "removed"})
		f.Remove("removed")
		assert.True(t, (<-pages).InventoryComplete)

		page := <-pages
		require.Len(t, page.Pods, 1)
		assert.EqualValues(t, 4999, page.Pods[0].Generation)
		assert.EqualValues(t, 5100, page.Pods[0].Version, "a repeat takes no version")
		assert.Equal(t, []string{"removed"}, page.RemovedPodUids)
		assert.Equal(t, fmt.Sprint(5000-eventBacklog), page.Events[0].Uid)
	})
}
