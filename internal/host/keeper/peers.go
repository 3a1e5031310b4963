package keeper

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"golang.org/x/net/netutil"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	keeperv1 "github.com/vmpool/vmpool/api/keeper/v1"
	"github.com/vmpool/vmpool/internal/pki"
)

const (
	maxConnections  = 512
	maxMessageBytes = 512 << 10
	listenRetry     = 500 * time.Millisecond
)

// identity returns the host's newest certificate, and whom it trusts.
type identity func() (*tls.Certificate, pki.Trust, error)

func (id identity) own() (*tls.Certificate, error) {
	certificate, _, err := id()
	return certificate, err
}

// verify returns who a peer is. A host's certificate may have expired: only a controller renews it,
// and witnesses are for when there is none.
func (id identity) verify(chain []*x509.Certificate) (pki.Identity, error) {
	_, trust, err := id()
	if err != nil {
		return pki.Identity{}, err
	}
	if len(chain) == 0 {
		return pki.Identity{}, errors.New("the peer showed no certificate")
	}
	if trust.CheckController(chain[0]) == nil {
		return pki.Controller(trust.Pool), nil
	}
	other, err := pki.Verify(trust.CA, chain[0], chain[0].NotBefore)
	if err == nil && other != pki.Host(trust.Pool, other.Name) {
		err = fmt.Errorf("the peer is %s, not a host or a current controller of pool %q", other, trust.Pool)
	}
	return other, err
}

// verifiedCaller reads the identity that the connection's handshake has verified.
func verifiedCaller(ctx context.Context) (pki.Identity, error) {
	if caller, ok := peer.FromContext(ctx); ok {
		if info, ok := caller.AuthInfo.(credentials.TLSInfo); ok && len(info.State.PeerCertificates) > 0 {
			return pki.IdentityOf(info.State.PeerCertificates[0])
		}
	}
	return pki.Identity{}, errors.New("the caller showed no certificate")
}

func newServer(k *keeper, id identity) *grpc.Server {
	server := grpc.NewServer(
		grpc.Creds(credentials.NewTLS(pki.ServerConfig(id.own, func(chain []*x509.Certificate) error {
			_, err := id.verify(chain)
			return err
		}))),
		grpc.ConnectionTimeout(vouchTimeout),
		grpc.MaxConcurrentStreams(16),
		grpc.MaxRecvMsgSize(maxMessageBytes),
		// With a window of a fixed size, gRPC does not answer each grant with a ping to measure the link.
		grpc.StaticStreamWindowSize(maxMessageBytes),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: time.Second, PermitWithoutStream: true}),
		grpc.KeepaliveParams(keepalive.ServerParameters{Time: 15 * time.Second, Timeout: 15 * time.Second}),
	)
	keeperv1.RegisterKeeperServer(server, &service{keeper: k, caller: verifiedCaller})
	return server
}

// keepServing never gives up: without a port the keeper still has its witnesses, and its VMs to pause.
func (k *keeper) keepServing(ctx context.Context, server *grpc.Server, address netip.AddrPort) {
	defer context.AfterFunc(ctx, server.Stop)()
	for {
		listener, err := net.Listen("tcp", address.String())
		k.mu.Lock()
		k.listenErr = err
		k.mu.Unlock()
		if err == nil {
			_ = server.Serve(netutil.LimitListener(listener, maxConnections))
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(listenRetry):
		}
	}
}

// askWitness makes a connection for each call. One that had lived through a partition would be
// backing off just when it has healed.
func (id identity) askWitness(ctx context.Context, w witness, serial uint64) error {
	isWitness := pki.Check(func(chain []*x509.Certificate) error {
		other, err := id.verify(chain)
		if err == nil && other != pki.Host(other.Pool, w.Name) {
			err = fmt.Errorf("the peer is %s, not witness %s", other, w.Name)
		}
		return err
	})
	conn, err := grpc.NewClient("passthrough:///"+w.Address.String(), grpc.WithNoProxy(),
		grpc.WithTransportCredentials(credentials.NewTLS(pki.ClientConfig(id.own, isWitness.WithKey(w.KeyFingerprint)))))
	if err != nil {
		return err
	}
	defer conn.Close()
	_, err = keeperv1.NewKeeperClient(conn).Vouch(ctx, &keeperv1.VouchRequest{Serial: serial})
	if status.Code(err) == codes.FailedPrecondition {
		return errDenied
	}
	return err
}
