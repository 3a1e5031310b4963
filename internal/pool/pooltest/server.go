package pooltest

import (
	"crypto/tls"
	"crypto/x509"
	"net"
	"net/http/httptest"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/status"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
)

// ServeHost serves a host's API on loopback for the rest of the test, and returns how to dial it.
func ServeHost(t *testing.T, host hostv1.HostServer) (netip.AddrPort, *tls.Config) {
	t.Helper()
	// Only for its ready-made certificate.
	lender := httptest.NewTLSServer(nil)
	lender.Close()
	pair, roots := lender.TLS.Certificates[0], x509.NewCertPool()
	roots.AddCert(lender.Certificate())

	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	server := grpc.NewServer(grpc.Creds(credentials.NewServerTLSFromCert(&pair)))
	hostv1.RegisterHostServer(server, host)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	return netip.MustParseAddrPort(listener.Addr().String()), &tls.Config{RootCAs: roots}
}

// Refuse returns the error with which a host turns a call down.
func Refuse(refusal *hostv1.Refusal) error {
	refused, err := status.New(codes.FailedPrecondition, refusal.GetMessage()).WithDetails(refusal)
	if err != nil {
		return err
	}
	return refused.Err()
}
