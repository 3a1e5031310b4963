package gateway

import (
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"

	gatewayv1 "github.com/vmpool/vmpool/api/gateway/v1"
	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/internal/pki"
)

// newerLeader sends routes that a gateway knows, and then some with a field of a later release.
type newerLeader struct {
	gatewayv1.UnimplementedGatewayServer
}

func (newerLeader) WatchRoutes(_ *gatewayv1.WatchRoutesRequest, stream gatewayv1.Gateway_WatchRoutesServer) error {
	if err := stream.Send(&gatewayv1.WatchRoutesResponse{Epoch: 1, Routes: &hostv1.Routes{Vni: 1}}); err != nil {
		return err
	}
	newer := &hostv1.Routes{Vni: 2}
	newer.ProtoReflect().SetUnknown([]byte{15 << 3, 1})
	return stream.Send(&gatewayv1.WatchRoutesResponse{Epoch: 1, Routes: newer})
}

func TestRoutesThatAreKnownOnlyInPartAreNotApplied(t *testing.T) {
	const pool = "default"
	ca, err := pki.NewAuthority(pool)
	require.NoError(t, err)
	key, err := pki.NewKey()
	require.NoError(t, err)
	certificate, err := ca.Issue(pki.Gateway(pool), key.Public(), time.Hour)
	require.NoError(t, err)
	keyPEM, err := pki.EncodeKey(key)
	require.NoError(t, err)
	dir := t.TempDir()
	for name, content := range map[string][]byte{"tls.key": keyPEM, "tls.crt": pki.EncodeCertificate(certificate), "ca.crt": pki.EncodeCertificate(ca.Certificate())} {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), content, 0o600))
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	server := grpc.NewServer(grpc.Creds(credentials.NewTLS(pki.ServerConfig(ca.Own(pki.Controller(pool)), nil))))
	gatewayv1.RegisterGatewayServer(server, newerLeader{})
	go func() { _ = server.Serve(listener) }()
	defer server.Stop()

	var applied []uint32
	f := &follower{Config: Config{Pool: pool, CredentialsDir: dir, Logger: slog.New(slog.DiscardHandler)}, apply: func(routes *hostv1.Routes) error {
		applied = append(applied, routes.GetVni())
		return nil
	}}
	assert.ErrorContains(t, f.watch(t.Context(), listener.Addr().String()), "too old for the routes: it does not know vmpool.host.v1.Routes#15")
	assert.Equal(t, []uint32{1}, applied)
}
