package hostclient

import (
	"context"
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/encoding"
	grpcproto "google.golang.org/grpc/encoding/proto"
	"google.golang.org/protobuf/proto"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
)

func routesOf(hosts uint64) *hostv1.Routes {
	routes := &hostv1.Routes{PodRange: "10.208.0.0/14"}
	for i := range hosts {
		routes.Peers = append(routes.Peers, &hostv1.Routes_Peer{Name: fmt.Sprint("host-", i), Address: "192.0.2.1", Prefixes: []string{"10.208.0.0/24"}})
	}
	return routes
}

// SetRoutes takes only the routes of as many hosts as the order's sequence says.
func (scriptedHost) SetRoutes(_ context.Context, request *hostv1.SetRoutesRequest) (*hostv1.SetRoutesResponse, error) {
	if !proto.Equal(request.Routes, routesOf(request.Order.GetSequence())) {
		return nil, fmt.Errorf("order %d has %d peers", request.Order.GetSequence(), len(request.Routes.GetPeers()))
	}
	return &hostv1.SetRoutesResponse{}, nil
}

func TestEncodedRoutesArriveWithEachOrder(t *testing.T) {
	client := dialScriptedHost(t)
	table, err := EncodeRoutes(routesOf(1000))
	require.NoError(t, err)
	assert.NoError(t, client.SetRoutes(t.Context(), &hostv1.Order{Sequence: 1000}, table))
	assert.EqualError(t, client.SetRoutes(t.Context(), &hostv1.Order{Sequence: 7}, table), "order 7 has 1000 peers")
}

func TestRoutesAreNotCopiedForEachHost(t *testing.T) {
	table, err := EncodeRoutes(routesOf(1000))
	require.NoError(t, err)
	sent, err := appendingCodec{encoding.GetCodecV2(grpcproto.Name), table.request}.Marshal(&hostv1.SetRoutesRequest{Order: &hostv1.Order{Epoch: 1}})
	require.NoError(t, err)
	assert.Less(t, sent[0].Len(), 16)
	assert.Same(t, &table.request[0], &sent[1].ReadOnlyData()[0])
}
