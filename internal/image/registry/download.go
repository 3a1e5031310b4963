package registry

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"syscall"
	"time"
)

// Download returns the content at a URL of a user's, which is no registry's. The caller checks it
// against a checksum, so plain HTTP will do.
func (c *Client) Download(ctx context.Context, address *url.URL) (io.ReadCloser, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, address.String(), nil)
	if err != nil {
		return nil, err
	}
	response, err := (&http.Client{Transport: downloadTransport{c}}).Do(request)
	if err != nil {
		return nil, withoutServersWords(err)
	}
	if response.StatusCode != http.StatusOK {
		response.Body.Close()
		return nil, fmt.Errorf("the server answered %d %s", response.StatusCode, http.StatusText(response.StatusCode))
	}
	return response.Body, nil
}

// withoutServersWords keeps an error from showing a pod's owner what a server that only the host can
// reach has said, such as its banner or the names in its certificate.
func withoutServersWords(err error) error {
	if failure, ofNetwork := errors.AsType[*net.OpError](err); ofNetwork {
		return failure
	}
	if _, untrusted := errors.AsType[*tls.CertificateVerificationError](err); untrusted {
		return errors.New("the server's certificate is not trusted, or not for its name")
	}
	for _, known := range []error{ErrStalled, errBlocked, context.Canceled} {
		if errors.Is(err, known) {
			return known
		}
	}
	return errors.New("the server gave no answer in HTTP, or redirected too often")
}

var errBlocked = errors.New("the address is in a range that pods may not reach")

// downloadTransport keeps a URL, and its redirects, from leading to a blocked address.
type downloadTransport struct{ client *Client }

func (t downloadTransport) RoundTrip(request *http.Request) (*http.Response, error) {
	transport := t.client.transportFor(request.URL).Clone()
	transport.DisableKeepAlives = true
	// A proxy resolves names itself, and may well be on loopback.
	if proxy, err := transport.Proxy(request); err == nil && proxy == nil {
		transport.DialContext = (&net.Dialer{Timeout: 30 * time.Second, Control: t.refuseBlocked}).DialContext
	} else if err := t.refuseBlocked("", net.JoinHostPort(request.URL.Hostname(), "0"), nil); err != nil {
		return nil, err
	}
	return t.client.watched(transport, request)
}

func (t downloadTransport) refuseBlocked(_, endpoint string, _ syscall.RawConn) error {
	parsed, _ := netip.ParseAddrPort(endpoint) // A name is in no range.
	address := parsed.Addr().Unmap().WithZone("")
	if slices.ContainsFunc(t.client.config.Blocked, func(blocked netip.Prefix) bool { return blocked.Contains(address) }) {
		return errBlocked
	}
	return nil
}
