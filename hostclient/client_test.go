package hostclient

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"io"
	"net"
	"net/http/httptest"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/status"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

// newerHost is the epoch at which the host plays one that no longer speaks this protocol.
const newerHost = 99

type scriptedHost struct{ hostv1.UnimplementedHostServer }

// EnsurePod fails with the code that is given as the generation, and always attaches a refusal.
func (scriptedHost) EnsurePod(ctx context.Context, request *hostv1.EnsurePodRequest) (*hostv1.EnsurePodResponse, error) {
	if _, bounded := ctx.Deadline(); !bounded {
		return nil, status.Error(codes.Internal, "no deadline")
	}
	failure, err := status.New(codes.Code(request.GetGeneration()), "failed").WithDetails(&hostv1.Refusal{Reason: hostv1.Refusal_REASON_NO_CPU, Message: "no CPU"})
	if err != nil {
		return nil, err
	}
	return nil, failure.Err()
}

func (scriptedHost) Watch(request *hostv1.WatchRequest, stream hostv1.Host_WatchServer) error {
	if request.GetEpoch() == newerHost {
		return stream.Send(&hostv1.WatchResponse{ProtocolVersion: request.GetProtocolVersion() + 1, InventoryComplete: true})
	}
	<-stream.Context().Done()
	return nil
}

func (scriptedHost) ReadLog(_ *hostv1.ReadLogRequest, stream hostv1.Host_ReadLogServer) error {
	if err := stream.Send(&hostv1.ReadLogResponse{Text: []byte("a line\n")}); err != nil {
		return err
	}
	return status.Error(codes.NotFound, "the log was rotated away")
}

// Stream answers with the pod's UID and the first input.
func (scriptedHost) Stream(stream hostv1.Host_StreamServer) error {
	open, err := stream.Recv()
	if err != nil {
		return err
	}
	input, err := stream.Recv()
	if err != nil {
		return err
	}
	return stream.Send(&podv1.StreamOutput{Kind: &podv1.StreamOutput_Stdout{Stdout: append([]byte(open.GetOpen().GetUid()), input.GetInput().GetStdin()...)}})
}

func dialScriptedHost(t *testing.T) *Client {
	// Only for its ready-made certificate.
	lender := httptest.NewTLSServer(nil)
	lender.Close()
	pair, roots := lender.TLS.Certificates[0], x509.NewCertPool()
	roots.AddCert(lender.Certificate())

	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	server := grpc.NewServer(grpc.Creds(credentials.NewServerTLSFromCert(&pair)))
	hostv1.RegisterHostServer(server, scriptedHost{})
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)

	client, err := Dial(netip.MustParseAddrPort(listener.Addr().String()), &tls.Config{RootCAs: roots})
	require.NoError(t, err)
	t.Cleanup(func() { _ = client.Close() })
	return client
}

func TestClient(t *testing.T) {
	client := dialScriptedHost(t)

	t.Run("only a failed precondition is a refusal", func(t *testing.T) {
		_, err := client.EnsurePod(t.Context(), &hostv1.EnsurePodRequest{Generation: uint64(codes.FailedPrecondition)})
		assert.EqualError(t, err, "no CPU")
		assert.Equal(t, hostv1.Refusal_REASON_NO_CPU, RefusalOf(err).GetReason())

		_, err = client.EnsurePod(t.Context(), &hostv1.EnsurePodRequest{Generation: uint64(codes.Unavailable)})
		assert.Equal(t, codes.Unavailable, status.Code(err))
		assert.Nil(t, RefusalOf(err))
	})
	t.Run("a log keeps what came before its error", func(t *testing.T) {
		var log strings.Builder
		assert.EqualError(t, client.ReadLog(t.Context(), &hostv1.ReadLogRequest{}, &log), "the log was rotated away")
		assert.Equal(t, "a line\n", log.String())
	})
	t.Run("a stream opens, carries both ways and ends", func(t *testing.T) {
		stream, err := client.OpenStream(t.Context(), "uid:", &podv1.StreamTarget{})
		require.NoError(t, err)
		require.NoError(t, stream.Send(&podv1.StreamInput{Kind: &podv1.StreamInput_Stdin{Stdin: []byte("hello")}}))
		output, err := stream.Recv()
		require.NoError(t, err)
		assert.Equal(t, "uid:hello", string(output.GetStdout()))
		_, err = stream.Recv()
		assert.Equal(t, io.EOF, err)
	})
	t.Run("nothing is taken from a host of a newer protocol", func(t *testing.T) {
		err := client.Watch(t.Context(), newerHost, func(*hostv1.WatchResponse) { t.Error("its message was passed on") })
		assert.ErrorContains(t, err, "upgrade the controller")
	})
	t.Run("a field that an older host lacks is named", func(t *testing.T) {
		err := &Error{Refusal: &hostv1.Refusal{Message: "it does not know vmpool.pod.v1.Pod#11"}}
		assert.EqualError(t, err, "it does not know vmpool.pod.v1.Pod.sysctls")
	})
	t.Run("silence ends a watch", func(t *testing.T) {
		client.silence = 50 * time.Millisecond
		assert.ErrorIs(t, client.Watch(t.Context(), 1, func(*hostv1.WatchResponse) {}), ErrSilent)
	})
}
