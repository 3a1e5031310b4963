package registry

import (
	"context"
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
	if failure, named := errors.AsType[*url.Error](err); named {
		err = failure.Err // The URL may be signed, and goes without saying.
	}
	if err != nil {
		return nil, err
	}
	if response.StatusCode != http.StatusOK {
		response.Body.Close()
		return nil, fmt.Errorf("the server answered %d %s", response.StatusCode, http.StatusText(response.StatusCode))
	}
	return response.Body, nil
}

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
		return fmt.Errorf("%s is in a range that pods may not reach", address)
	}
	return nil
}
