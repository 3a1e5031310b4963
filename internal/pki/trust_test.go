package pki

import (
	"net"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/status"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	peerv1 "github.com/vmpool/vmpool/api/peer/v1"
)

func TestHostServerKeepsRolesToTheirServices(t *testing.T) {
	authority := newAuthority(t)
	trust := Trust{CA: authority.Certificate(), Pool: "blue"}
	server := grpc.NewServer(trust.HostServerOptions(authority.Own(Host("blue", "a")), peerv1.Peer_ServiceDesc.ServiceName)...)
	hostv1.RegisterHostServer(server, hostv1.UnimplementedHostServer{})
	peerv1.RegisterPeerServer(server, peerv1.UnimplementedPeerServer{})
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	go func() { _ = server.Serve(listener) }()
	defer server.Stop()

	const reached, denied, shutOut = codes.Unimplemented, codes.PermissionDenied, codes.Unavailable
	for name, test := range map[string]struct {
		own          Source
		orders, peer codes.Code
	}{
		"controller":           {authority.Own(Controller("blue")), reached, denied},
		"host":                 {authority.Own(Host("blue", "b")), denied, reached},
		"gateway":              {authority.Own(Gateway("blue")), shutOut, shutOut},
		"host of another pool": {authority.Own(Host("red", "b")), shutOut, shutOut},
		"host of another CA":   {newAuthority(t).Own(Host("blue", "b")), shutOut, shutOut},
		"anonymous":            {nil, shutOut, shutOut},
	} {
		t.Run(name, func(t *testing.T) {
			conn, err := grpc.NewClient("passthrough:///"+listener.Addr().String(), grpc.WithNoProxy(),
				grpc.WithTransportCredentials(credentials.NewTLS(ClientConfig(test.own, Is(trust.CA, Host("blue", "a"))))))
			require.NoError(t, err)
			defer conn.Close()

			_, err = hostv1.NewHostClient(conn).EnsurePod(t.Context(), &hostv1.EnsurePodRequest{})
			assert.Equal(t, test.orders, status.Code(err), "a unary order")
			watch, err := hostv1.NewHostClient(conn).Watch(t.Context(), &hostv1.WatchRequest{})
			if err == nil {
				_, err = watch.Recv()
			}
			assert.Equal(t, test.orders, status.Code(err), "a streaming order")
			read, err := peerv1.NewPeerClient(conn).Read(t.Context())
			if err == nil {
				_, err = read.Recv()
			}
			assert.Equal(t, test.peer, status.Code(err), "a peer's read")
		})
	}
}
