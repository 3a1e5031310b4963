package fleet

import (
	"crypto/tls"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	keeperv1 "github.com/vmpool/vmpool/api/keeper/v1"
	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/hostclient"
	"github.com/vmpool/vmpool/internal/pool/pooltest"
	"github.com/vmpool/vmpool/internal/pool/vmhosts"
	"github.com/vmpool/vmpool/internal/pool/vmhosts/vmhoststest"
)

func TestAConnectionEndsWithItsKeyAndItsVMHost(t *testing.T) {
	address, trust := pooltest.ServeHost(t, pooltest.NewHost(1))
	host := &v1alpha1.VMHost{ObjectMeta: metav1.ObjectMeta{Name: "a"}, Spec: v1alpha1.VMHostSpec{
		Pool: "ours", Enrolment: v1alpha1.Enrolment{KeyFingerprint: "first", Address: address.Addr().String(), APIPort: int32(address.Port()), KeeperPort: int32(address.Port())},
	}}
	foreign := host.DeepCopy()
	foreign.Name, foreign.Spec.Pool = "b", "theirs"
	api := vmhoststest.NewClient(host, foreign)
	informer := vmhosts.NewInformer(api, "ours")
	go informer.RunWithContext(t.Context())
	pooltest.Eventually(t, "the cache", informer.HasSynced)
	keys := make(chan string, 10)
	fleet, err := Connect(informer, func(_, key string) *tls.Config { keys <- key; return trust })
	require.NoError(t, err)
	defer fleet.Close()
	connect := func() *hostclient.Client {
		client, err := fleet.Client("a")
		require.NoError(t, err)
		require.NoError(t, client.SetRoutes(t.Context(), &hostv1.Order{}, hostclient.RouteTable{}))
		return client
	}
	awaitClosed := func(client *hostclient.Client) {
		pooltest.Eventually(t, "the connection to close", func() bool { return client.SetRoutes(t.Context(), &hostv1.Order{}, hostclient.RouteTable{}) != nil })
	}

	assert.Equal(t, "first", <-keys, "it connects before anyone asks")
	first := connect()
	_, err = fleet.Client("b")
	assert.ErrorContains(t, err, "not in the pool")

	keeper, key, err := fleet.Keeper("a")
	require.NoError(t, err)
	assert.Equal(t, "first", key)
	fleet.RedialKeeper("a")
	_, err = keeper.Deny(t.Context(), &keeperv1.DenyRequest{})
	assert.Equal(t, codes.Canceled, status.Code(err))
	keeper, _, err = fleet.Keeper("a")
	require.NoError(t, err)
	_, err = keeper.Deny(t.Context(), &keeperv1.DenyRequest{})
	assert.Equal(t, codes.Unimplemented, status.Code(err), "the new connection reaches the server")
	assert.Same(t, first, connect(), "that to hostd stays")

	host.Spec.Enrolment.KeyFingerprint = "second"
	_, err = api.Update(t.Context(), host, metav1.UpdateOptions{})
	require.NoError(t, err)
	awaitClosed(first)
	second := connect()
	assert.Equal(t, "second", <-keys)
	_, err = keeper.Deny(t.Context(), &keeperv1.DenyRequest{})
	assert.Equal(t, codes.Canceled, status.Code(err))

	require.NoError(t, api.Delete(t.Context(), "a", metav1.DeleteOptions{}))
	awaitClosed(second)
	_, err = fleet.Client("a")
	assert.ErrorContains(t, err, "not in the pool")
}
