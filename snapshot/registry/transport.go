package registry

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"os"
	"time"

	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
)

const (
	dialTimeout = 10 * time.Second
	// stallTimeout leaves a registry time to store a pack before it answers.
	stallTimeout = time.Minute
)

// guardedTransport carries the requests for one artifact.
type guardedTransport struct {
	*http.Transport
	plainHTTP bool
}

func newTransport(artifact *snapshotv1.Artifact, host string, stall time.Duration) (*guardedTransport, error) {
	roots, err := trustedRoots(artifact.GetCaCertificates())
	if err != nil {
		return nil, err
	}
	return &guardedTransport{
		plainHTTP: artifact.GetPlainHttp() || isLoopback(host),
		Transport: &http.Transport{
			Proxy: http.ProxyFromEnvironment,
			DialContext: func(ctx context.Context, network, address string) (net.Conn, error) {
				conn, err := (&net.Dialer{Timeout: dialTimeout}).DialContext(ctx, network, address)
				if err != nil {
					return nil, err
				}
				return &watchedConn{Conn: conn, timeout: stall}, nil
			},
			TLSClientConfig:     &tls.Config{MinVersion: tls.VersionTLS12, RootCAs: roots},
			MaxIdleConnsPerHost: 8,
			IdleConnTimeout:     stall / 2,
			// Ranges count the bytes as they are stored.
			DisableCompression: true,
		},
	}, nil
}

// trustedRoots returns nil for the machine's own.
func trustedRoots(extra []byte) (*x509.CertPool, error) {
	if len(extra) == 0 {
		return nil, nil
	}
	roots, err := x509.SystemCertPool()
	if err != nil {
		return nil, fmt.Errorf("read the machine's CA certificates: %w", err)
	}
	if !roots.AppendCertsFromPEM(extra) {
		return nil, errors.New("the registry's CA certificates are not PEM")
	}
	return roots, nil
}

func isLoopback(host string) bool {
	bare := (&url.URL{Host: host}).Hostname()
	address, err := netip.ParseAddr(bare)
	return bare == "localhost" || err == nil && address.IsLoopback()
}

func (t *guardedTransport) RoundTrip(request *http.Request) (*http.Response, error) {
	// The library tries plain HTTP with every private address, which would expose the credentials.
	// A download that is redirected without them is safe, because its content is sealed.
	harmlessRedirect := request.Response != nil && request.Method == http.MethodGet && request.Header.Get("Authorization") == ""
	if request.URL.Scheme != "https" && !t.plainHTTP && !harmlessRedirect {
		if request.Body != nil {
			_ = request.Body.Close()
		}
		return nil, fmt.Errorf("plain HTTP to %s is not allowed", request.URL.Host)
	}
	return t.Transport.RoundTrip(request)
}

// watchedConn fails when nothing has moved in either direction for the timeout.
type watchedConn struct {
	net.Conn
	timeout time.Duration
}

func (c *watchedConn) Read(p []byte) (int, error) { return c.watch(c.Conn.Read, p) }

func (c *watchedConn) Write(p []byte) (int, error) { return c.watch(c.Conn.Write, p) }

func (c *watchedConn) watch(move func([]byte) (int, error), p []byte) (int, error) {
	if err := c.SetDeadline(time.Now().Add(c.timeout)); err != nil {
		return 0, err
	}
	n, err := move(p)
	if errors.Is(err, os.ErrDeadlineExceeded) {
		// Not wrapped: a timeout would be retried, and so waited for, several times over.
		err = fmt.Errorf("the registry stalled for %s", c.timeout)
	}
	return n, err
}
