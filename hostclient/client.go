// Package hostclient makes calls to one host: it keeps the connection, sets deadlines, and tells a
// refusal, which is a definite no, from every other failure, whose outcome is unknown.
package hostclient

import (
	"context"
	"crypto/tls"
	"fmt"
	"net/netip"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/keepalive"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
)

const (
	orderTimeout = 15 * time.Second
	// removeTimeout is longer, since the host answers only once the VM and its disks are gone.
	removeTimeout = time.Minute
	usageTimeout  = 8 * time.Second
	// watchSilence is four missed heartbeats.
	watchSilence = 8 * time.Second

	maxReplyBytes = 16 << 20
	// tlsRecordBytes is the most that one write to the socket carries.
	tlsRecordBytes = 16 << 10
	// With windows of a fixed size, gRPC does not answer each heartbeat with a ping to measure the link.
	streamWindowBytes, connectionWindowBytes = 1 << 20, 4 << 20
)

// Client calls one host. It is safe for concurrent use.
type Client struct {
	conn    *grpc.ClientConn
	host    hostv1.HostClient
	silence time.Duration
}

// Dial connects in the background, and again whenever the connection breaks, until Close.
// The TLS configuration decides who may answer.
func Dial(address netip.AddrPort, config *tls.Config) (*Client, error) {
	conn, err := dial(address, config, 2*time.Second, maxReplyBytes, tlsRecordBytes)
	if err != nil {
		return nil, err
	}
	return &Client{conn: conn, host: hostv1.NewHostClient(conn), silence: watchSilence}, nil
}

func dial(address netip.AddrPort, config *tls.Config, maxDelay time.Duration, replyBytes, writeBufferBytes int) (*grpc.ClientConn, error) {
	conn, err := grpc.NewClient("passthrough:///"+address.String(),
		grpc.WithTransportCredentials(credentials.NewTLS(config)),
		grpc.WithNoProxy(),
		grpc.WithIdleTimeout(0),
		grpc.WithStaticStreamWindowSize(streamWindowBytes),
		grpc.WithStaticConnWindowSize(connectionWindowBytes),
		// TLS has a buffer already, and a pool has thousands of connections.
		grpc.WithReadBufferSize(0),
		grpc.WithWriteBufferSize(writeBufferBytes),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: 100 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: maxDelay},
			MinConnectTimeout: 5 * time.Second,
		}),
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 10 * time.Second, Timeout: 10 * time.Second, PermitWithoutStream: true}),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(replyBytes)),
	)
	if err != nil {
		return nil, fmt.Errorf("connect to %s: %w", address, err)
	}
	go stayConnected(conn)
	return conn, nil
}

// stayConnected undoes gRPC's laziness, so that a standby has its connections when it takes over.
func stayConnected(conn *grpc.ClientConn) {
	for state := conn.GetState(); state != connectivity.Shutdown; state = conn.GetState() {
		if state == connectivity.Idle {
			conn.Connect()
		}
		conn.WaitForStateChange(context.Background(), state)
	}
}

// Close ends the connection and every call on it.
func (c *Client) Close() error { return c.conn.Close() }

// RetryNow cuts short the wait before the next attempt to connect.
func (c *Client) RetryNow() { c.conn.ResetConnectBackoff() }

// EnsurePod admits a pod or updates its description.
func (c *Client) EnsurePod(ctx context.Context, request *hostv1.EnsurePodRequest) (*hostv1.EnsurePodResponse, error) {
	return call(ctx, orderTimeout, c.host.EnsurePod, request)
}

// RemovePod ends a pod's VM at once and deletes all that the host has of it.
func (c *Client) RemovePod(ctx context.Context, request *hostv1.RemovePodRequest) (*hostv1.RemovePodResponse, error) {
	return call(ctx, removeTimeout, c.host.RemovePod, request)
}

// UpdateCluster sends the pages of one change to the host's Services and policy sets. With replace,
// they are all that the host is to have.
func (c *Client) UpdateCluster(ctx context.Context, order *hostv1.Order, replace bool, pages []*hostv1.Cluster) error {
	ctx, cancel := context.WithTimeout(ctx, orderTimeout)
	defer cancel()
	stream, err := c.host.UpdateCluster(ctx)
	if err != nil {
		return typed(err)
	}
	for _, page := range pages {
		// The cause of a failed send comes with the reply.
		if stream.Send(&hostv1.UpdateClusterRequest{Order: order, Replace: replace, Changed: page}) != nil {
			break
		}
	}
	_, err = stream.CloseAndRecv()
	return typed(err)
}

// ReadUsage returns what the host's pods consume.
func (c *Client) ReadUsage(ctx context.Context) (*hostv1.ReadUsageResponse, error) {
	return call(ctx, usageTimeout, c.host.ReadUsage, &hostv1.ReadUsageRequest{})
}

func call[Request, Response any](
	ctx context.Context, timeout time.Duration,
	method func(context.Context, Request, ...grpc.CallOption) (Response, error), request Request,
) (Response, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	response, err := method(ctx, request)
	return response, typed(err)
}
