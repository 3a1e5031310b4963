package registry

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"golang.org/x/net/http/httpproxy"
)

// ErrStalled marks a request that made no progress for the stall timeout.
var ErrStalled = errors.New("the registry stalled")

func newTransport(tlsConfig *tls.Config) *http.Transport {
	proxy := httpproxy.FromEnvironment().ProxyFunc()
	return &http.Transport{
		Proxy:               func(request *http.Request) (*url.URL, error) { return proxy(request.URL) },
		DialContext:         (&net.Dialer{Timeout: 30 * time.Second}).DialContext,
		TLSClientConfig:     tlsConfig,
		TLSHandshakeTimeout: 30 * time.Second,
		IdleConnTimeout:     90 * time.Second,
		MaxIdleConnsPerHost: parallelLayers,
		// A layer's digest is that of the bytes as they are stored.
		DisableCompression: true,
	}
}

// guardedTransport carries the requests for one endpoint.
type guardedTransport struct {
	client    *Client
	plainHTTP bool
	// A mirror is told which registry it stands in for, since one may serve several.
	mirrorHost, upstream string
}

func (t *guardedTransport) RoundTrip(request *http.Request) (*http.Response, error) {
	// The library tries plain HTTP with every private address, which would expose credentials.
	// A redirect without them is safe, because content is checked against its digest.
	harmlessRedirect := request.Response != nil && request.Body == nil && request.Header.Get("Authorization") == "" &&
		strings.Contains(request.Response.Request.URL.Path, "/blobs/")
	if request.URL.Scheme != "https" && !t.plainHTTP && !harmlessRedirect {
		return nil, fmt.Errorf("plain HTTP is refused, because %s is not listed as an insecure registry", request.URL.Host)
	}

	request = request.Clone(request.Context())
	if request.URL.Host == t.mirrorHost && request.Response == nil && strings.HasPrefix(request.URL.Path, "/v2/") {
		query := request.URL.Query()
		query.Set("ns", t.upstream)
		request.URL.RawQuery = query.Encode()
	}
	return t.client.watched(t.client.transportFor(request.URL), request)
}

func (c *Client) transportFor(address *url.URL) *http.Transport {
	if slices.Contains(c.config.Insecure, address.Host) {
		return c.unverified
	}
	return c.verified
}

// watched makes a request that ends when it stalls.
func (c *Client) watched(transport *http.Transport, request *http.Request) (*http.Response, error) {
	timeout := c.config.StallTimeout
	ctx, cancel := context.WithCancelCause(request.Context())
	body := &watchedBody{ctx: ctx, cancel: cancel, timeout: timeout}
	body.timer = time.AfterFunc(timeout, func() { cancel(fmt.Errorf("%w: it sent nothing for %s", ErrStalled, timeout)) })
	defer body.timer.Stop()

	response, err := transport.RoundTrip(request.WithContext(ctx))
	if err != nil {
		err = body.explain(err)
		cancel(nil)
		return nil, err
	}
	body.source, response.Body = response.Body, body
	return response, nil
}

// watchedBody ends its request when one read takes longer than the timeout.
type watchedBody struct {
	source  io.ReadCloser
	ctx     context.Context
	cancel  context.CancelCauseFunc
	timer   *time.Timer
	timeout time.Duration
}

func (b *watchedBody) Read(p []byte) (int, error) {
	b.timer.Reset(b.timeout)
	n, err := b.source.Read(p)
	b.timer.Stop()
	if err != nil && !errors.Is(err, io.EOF) {
		err = b.explain(err)
	}
	return n, err
}

func (b *watchedBody) Close() error {
	defer b.cancel(nil)
	return b.source.Close()
}

func (b *watchedBody) explain(err error) error {
	if cause := context.Cause(b.ctx); errors.Is(cause, ErrStalled) {
		return cause
	}
	return err
}
