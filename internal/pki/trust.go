package pki

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"
)

// Trust tells the controllers and hosts of one pool by their certificates.
type Trust struct {
	CA   *x509.Certificate
	Pool string
}

// CheckController accepts only a valid certificate of one of the pool's controllers.
func (t Trust) CheckController(leaf *x509.Certificate) error {
	return Is(t.CA, Controller(t.Pool))([]*x509.Certificate{leaf})
}

// HostName returns the name of the pool's host that a valid certificate belongs to.
func (t Trust) HostName(leaf *x509.Certificate) (string, error) {
	identity, err := Verify(t.CA, leaf, time.Now())
	if err != nil {
		return "", err
	}
	if identity != Host(t.Pool, identity.Name) {
		return "", fmt.Errorf("the peer is %s, not a host of pool %q", identity, t.Pool)
	}
	return identity.Name, nil
}

// ControllerOrHost is a Check that lets in the pool's controllers and hosts.
func (t Trust) ControllerOrHost(chain []*x509.Certificate) error {
	if len(chain) == 0 {
		return errors.New("the peer showed no certificate")
	}
	identity, err := Verify(t.CA, chain[0], time.Now())
	if err != nil {
		return err
	}
	if identity != Controller(t.Pool) && identity != Host(t.Pool, identity.Name) {
		return fmt.Errorf("the peer is %s, not a controller or host of pool %q", identity, t.Pool)
	}
	return nil
}

// HostServerOptions secures a host's gRPC server. The named services are for the pool's hosts,
// and every other one is for its controllers, so a service added later is closed to hosts.
func (t Trust) HostServerOptions(own Source, hostServices ...string) []grpc.ServerOption {
	admit := func(ctx context.Context, method string) error {
		want := RoleController
		if service, _, _ := strings.Cut(strings.TrimPrefix(method, "/"), "/"); slices.Contains(hostServices, service) {
			want = RoleHost
		}
		if identity, err := callerOf(ctx); err != nil || identity.Role != want {
			return status.Errorf(codes.PermissionDenied, "only a %s may call %s", want, method)
		}
		return nil
	}
	return []grpc.ServerOption{
		grpc.Creds(credentials.NewTLS(ServerConfig(own, t.ControllerOrHost))),
		grpc.ChainUnaryInterceptor(func(ctx context.Context, request any, info *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
			if err := admit(ctx, info.FullMethod); err != nil {
				return nil, err
			}
			return next(ctx, request)
		}),
		grpc.ChainStreamInterceptor(func(server any, stream grpc.ServerStream, info *grpc.StreamServerInfo, next grpc.StreamHandler) error {
			if err := admit(stream.Context(), info.FullMethod); err != nil {
				return err
			}
			return next(server, stream)
		}),
	}
}

// callerOf reads the identity that the connection's handshake has verified.
func callerOf(ctx context.Context) (Identity, error) {
	if caller, ok := peer.FromContext(ctx); ok {
		if info, ok := caller.AuthInfo.(credentials.TLSInfo); ok && len(info.State.PeerCertificates) > 0 {
			return IdentityOf(info.State.PeerCertificates[0])
		}
	}
	return Identity{}, errors.New("the caller showed no certificate")
}
