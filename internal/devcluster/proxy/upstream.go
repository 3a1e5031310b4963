package proxy

import (
	"bufio"
	"context"
	"crypto/tls"
	"encoding/base64"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"time"
)

// An UpstreamFunc returns the proxy for a request, or nil for none.
type UpstreamFunc func(*http.Request) (*url.URL, error)

// dialUpstream makes the tunnel through the machine's own proxy, if it has one for target.
func (c Connect) dialUpstream(ctx context.Context, target string) (conn net.Conn, used bool, err error) {
	if c.Upstream == nil {
		return nil, false, nil
	}
	upstream, err := c.Upstream(&http.Request{URL: &url.URL{Scheme: "https", Host: target}})
	if err != nil || upstream == nil {
		return nil, err != nil, err
	}
	// Names are for the upstream proxy to resolve and judge.
	if literal, err := netip.ParseAddrPort(target); err == nil {
		if err := c.Allow(literal); err != nil {
			return nil, true, err
		}
	}
	if conn, err = dialProxy(ctx, upstream); err != nil {
		return nil, true, err
	}
	if err := requestTunnel(ctx, conn, upstream.User, target); err != nil {
		_ = conn.Close()
		return nil, true, fmt.Errorf("proxy %s: %w", upstream.Host, err)
	}
	return conn, true, nil
}

func dialProxy(ctx context.Context, proxy *url.URL) (net.Conn, error) {
	address := proxy.Host
	if proxy.Port() == "" {
		address = net.JoinHostPort(proxy.Hostname(), proxy.Scheme)
	}
	switch proxy.Scheme {
	case "http":
		return new(net.Dialer).DialContext(ctx, "tcp", address)
	case "https":
		return new(tls.Dialer).DialContext(ctx, "tcp", address)
	}
	return nil, fmt.Errorf("HTTPS_PROXY names a %s proxy; only http and https work", proxy.Scheme)
}

func requestTunnel(ctx context.Context, conn net.Conn, user *url.Userinfo, target string) error {
	request := &http.Request{Method: http.MethodConnect, URL: &url.URL{Opaque: target}, Host: target, Header: http.Header{}}
	if user != nil {
		password, _ := user.Password()
		request.Header.Set("Proxy-Authorization", "Basic "+base64.StdEncoding.EncodeToString([]byte(user.Username()+":"+password)))
	}
	deadline, _ := ctx.Deadline()
	if err := conn.SetDeadline(deadline); err != nil {
		return err
	}
	if err := request.Write(conn); err != nil {
		return err
	}
	// In TLS the client speaks first, so the reader takes nothing beyond the response.
	response, err := http.ReadResponse(bufio.NewReader(conn), request) //nolint:bodyclose // the body is the tunnel
	if err != nil {
		return err
	}
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("answered %s", response.Status)
	}
	return conn.SetDeadline(time.Time{})
}
