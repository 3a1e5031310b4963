package probe

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"io"
	"net/http"
	"net/url"
	"strconv"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/wrapperspb"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

const (
	// A gRPC message is preceded by a compression flag and its length.
	grpcPrefixBytes   = 5
	grpcOK            = "0"
	grpcUnimplemented = "12"
	healthServing     = 1
)

// checkGRPC makes the one call of grpc.health.v1 over plain HTTP/2, which spares the agent the
// gRPC library. Its request is one string and its reply one enum, each in field 1, so on the wire
// they are the same as protobuf's wrapper types.
func (t Target) checkGRPC(ctx context.Context, action *podv1.Action_GRPC, timeout time.Duration) Result {
	endpoint := t.endpoint("", action.Port)
	message, err := proto.Marshal(wrapperspb.String(action.Service))
	if err != nil {
		return Result{Verdict: Errored, Detail: err.Error()}
	}
	frame := append(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(message))), message...)
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://"+endpoint+"/grpc.health.v1.Health/Check", bytes.NewReader(frame))
	if err != nil {
		return Result{Verdict: Errored, Detail: err.Error()}
	}
	request.Header = http.Header{"Content-Type": {"application/grpc"}, "Te": {"trailers"}, "User-Agent": {probeAgent}}
	transport := &http.Transport{
		DialContext: t.dial, Protocols: new(http.Protocols), DisableKeepAlives: true, DisableCompression: true, MaxResponseHeaderBytes: maxHeaderBytes,
	}
	transport.Protocols.SetUnencryptedHTTP2(true)
	defer transport.CloseIdleConnections()

	response, err := transport.RoundTrip(request)
	if err != nil {
		return failed("timeout: failed to connect service %q within %s: %v", endpoint, timeout, err)
	}
	defer response.Body.Close()
	body, err := io.ReadAll(io.LimitReader(response.Body, maxBodyBytes))
	if err != nil {
		return failed("error: health rpc probe failed: %v", err)
	}
	// A call that fails at once has its status in the headers.
	field := func(name string) string { return cmp.Or(response.Trailer.Get(name), response.Header.Get(name)) }
	detail, _ := url.PathUnescape(field("Grpc-Message"))
	reply := &wrapperspb.Int32Value{}
	switch status := field("Grpc-Status"); {
	case status == grpcUnimplemented:
		return failed("error: this server does not implement the grpc health protocol (grpc.health.v1.Health): %s", detail)
	case status != grpcOK:
		return failed("error: health rpc probe failed: HTTP status %d, gRPC status %q: %s", response.StatusCode, status, detail)
	case len(body) < grpcPrefixBytes || body[0] != 0 || proto.Unmarshal(body[grpcPrefixBytes:], reply) != nil:
		return failed("error: health rpc probe failed: the reply is malformed")
	case reply.Value != healthServing:
		name := map[int32]string{0: "UNKNOWN", 2: "NOT_SERVING", 3: "SERVICE_UNKNOWN"}[reply.Value]
		return failed("service unhealthy (responded with %q)", cmp.Or(name, strconv.Itoa(int(reply.Value))))
	}
	return Result{}
}
