package probe

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net/http"
	"net/url"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

const (
	// Servers keep probes out of their logs, or let them in, by these prefixes.
	probeAgent = "kube-probe/1.34"
	hookAgent  = "kube-lifecycle/1.34"

	maxBodyBytes   = 10 << 10
	maxHeaderBytes = 256 << 10
	maxRedirects   = 10
)

func (t Target) checkHTTP(ctx context.Context, action *podv1.Action_HTTP) Result {
	status, body, err := t.get(ctx, action, action.Tls, probeAgent)
	switch {
	case err != nil:
		return failed("%v", err)
	case status < http.StatusOK || status >= http.StatusBadRequest:
		return failed("HTTP probe failed with statuscode: %d", status)
	case status >= http.StatusMultipleChoices:
		return Result{Detail: "Probe terminated redirects, Response body: " + body}
	}
	return Result{}
}

// callHook takes any answer as success, and falls back from HTTPS to HTTP, as the kubelet does.
func (t Target) callHook(ctx context.Context, action *podv1.Action_HTTP) error {
	_, _, err := t.get(ctx, action, action.Tls, hookAgent)
	if errors.Is(err, http.ErrSchemeMismatch) {
		_, _, err = t.get(ctx, withoutAuthorization(action), false, hookAgent)
	}
	return err
}

func withoutAuthorization(action *podv1.Action_HTTP) *podv1.Action_HTTP {
	plain := &podv1.Action_HTTP{Host: action.Host, Port: action.Port, Path: action.Path}
	for _, header := range action.Headers {
		if http.CanonicalHeaderKey(header.Name) != "Authorization" {
			plain.Headers = append(plain.Headers, header)
		}
	}
	return plain
}

func (t Target) get(ctx context.Context, action *podv1.Action_HTTP, secure bool, agent string) (status int, body string, err error) {
	address, err := url.Parse(action.Path) // it may carry a query
	if err != nil {
		address = &url.URL{Path: action.Path}
	}
	address.Scheme, address.Host = "http", t.endpoint(action.Host, action.Port)
	if secure {
		address.Scheme = "https"
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, address.String(), nil)
	if err != nil {
		return 0, "", err
	}
	for _, header := range action.Headers {
		request.Header.Add(header.Name, header.Value)
	}
	for name, value := range map[string]string{"User-Agent": agent, "Accept": "*/*"} {
		if _, ok := request.Header[name]; !ok {
			request.Header.Set(name, value)
		}
	}
	if request.Header.Get("Accept") == "" {
		request.Header.Del("Accept")
	}
	request.Host = request.Header.Get("Host")

	client := http.Client{CheckRedirect: followOnSameHost, Transport: &http.Transport{
		DialContext: t.dial,
		// A probe asks whether the server is up, not who it is.
		TLSClientConfig:        &tls.Config{InsecureSkipVerify: true},
		ForceAttemptHTTP2:      true,
		DisableKeepAlives:      true,
		DisableCompression:     true,
		MaxResponseHeaderBytes: maxHeaderBytes,
	}}
	response, err := client.Do(request)
	if err != nil {
		return 0, "", err
	}
	defer response.Body.Close()
	content, err := io.ReadAll(io.LimitReader(response.Body, maxBodyBytes))
	return response.StatusCode, string(content), err
}

func followOnSameHost(next *http.Request, earlier []*http.Request) error {
	if next.URL.Hostname() != earlier[0].URL.Hostname() {
		return http.ErrUseLastResponse
	}
	if len(earlier) >= maxRedirects {
		return errors.New("stopped after 10 redirects")
	}
	return nil
}
