package guestlink

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

func TestOvertakenCallsAroundAFreezeChangeNothing(t *testing.T) {
	agent := &fakeAgent{frozen: &guestv1.Frozen{Status: &podv1.Status{}, Logs: []*guestv1.LogEnd{{Offset: 7}}}}
	client := dial(t, agent)
	// delay opens a call now, and returns a function that sends its request.
	delay := func(request *guestv1.Request) func() *guestv1.Response {
		late, err := client.mux.OpenStream()
		require.NoError(t, err)
		return func() *guestv1.Response {
			wire, err := encodeMessage(request, MaxRequest)
			require.NoError(t, err)
			_, err = late.Write(wire)
			require.NoError(t, err)
			response := &guestv1.Response{}
			require.NoError(t, readMessage(late, response, maxResponse))
			return response
		}
	}
	lateThaw := delay(&guestv1.Request{Call: &guestv1.Request_Thaw{Thaw: &guestv1.Thaw{}}})
	frozen, err := client.Freeze(t.Context())
	require.NoError(t, err)
	assert.EqualValues(t, 7, frozen.Logs[0].Offset)
	assert.NotNil(t, lateThaw().GetError())

	lateFreeze := delay(&guestv1.Request{Call: &guestv1.Request_Freeze{Freeze: &guestv1.Freeze{}}})
	lateSync := delay(&guestv1.Request{Call: &guestv1.Request_Sync{Sync: named("old")}})
	require.NoError(t, client.Thaw(t.Context(), &guestv1.Thaw{Sync: named("new")}))
	assert.NotNil(t, lateFreeze().GetError())
	lateSync()
	assert.Equal(t, []string{"freeze", "thaw"}, agent.synced)
}

func TestBadFrozenIsRefused(t *testing.T) {
	for name, frozen := range map[string]*guestv1.Frozen{
		"no status":           {},
		"too many containers": {Status: &podv1.Status{Containers: make([]*podv1.ContainerStatus, maxContainers+1)}},
		"too many logs":       {Status: &podv1.Status{}, Logs: make([]*guestv1.LogEnd, maxLogs+1)},
	} {
		_, err := dial(t, &fakeAgent{frozen: frozen}).Freeze(t.Context())
		assert.ErrorIs(t, err, errUnexpected, name)
	}
}
