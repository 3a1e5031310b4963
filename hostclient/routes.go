package hostclient

import (
	"context"
	"fmt"

	"google.golang.org/grpc"
	"google.golang.org/grpc/encoding"
	grpcproto "google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/proto"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
)

// RouteTable is routes that are encoded once for all the hosts that get them. Encoded for each, the
// table of a large pool would take a pooled buffer of 1 MiB a host.
type RouteTable struct {
	// request is a SetRoutesRequest without its order.
	request mem.SliceBuffer
}

// EncodeRoutes prepares routes for SetRoutes.
func EncodeRoutes(routes *hostv1.Routes) (RouteTable, error) {
	request, err := proto.Marshal(&hostv1.SetRoutesRequest{Routes: routes})
	if err != nil {
		return RouteTable{}, fmt.Errorf("encode the routes: %w", err)
	}
	return RouteTable{request}, nil
}

// SetRoutes replaces the host's view of where the pool's addresses are.
func (c *Client) SetRoutes(ctx context.Context, order *hostv1.Order, table RouteTable) error {
	ctx, cancel := context.WithTimeout(ctx, orderTimeout)
	defer cancel()
	codec := appendingCodec{encoding.GetCodecV2(grpcproto.Name), table.request}
	_, err := c.host.SetRoutes(ctx, &hostv1.SetRoutesRequest{Order: order}, grpc.ForceCodecV2(codec))
	return typed(err)
}

// appendingCodec sends more fields after those of a request. Protobuf reads both parts as one message.
type appendingCodec struct {
	encoding.CodecV2
	fields mem.SliceBuffer
}

func (c appendingCodec) Marshal(request any) (mem.BufferSlice, error) {
	encoded, err := c.CodecV2.Marshal(request)
	return append(encoded, c.fields), err
}
