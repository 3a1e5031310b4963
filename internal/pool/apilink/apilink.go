// Package apilink makes clients of the API server recover within seconds of an outage's end.
//
// Left alone, an informer sleeps for up to a minute after a long outage, and again before it lists. And a
// connection that has lost its packets stalls for up to 45 s, with every call on it.
package apilink

import (
	"context"
	"errors"
	"log/slog"
	"math/rand/v2"
	"net/http"
	"slices"
	"time"

	"golang.org/x/sync/singleflight"
	"k8s.io/client-go/rest"

	"github.com/vmpool/vmpool/internal/ctxtime"
)

const (
	probeInterval = 500 * time.Millisecond
	probeTimeout  = 3 * time.Second
	// longestWait has watches try again even if the probe never passes, as where a proxy hides its path.
	longestWait = 30 * time.Second
)

// Resilient returns a copy of base whose clients give up silent connections, and whose watches wait for an
// absent API server instead of failing. Other calls fail as before. Each client has a connection of its own.
func Resilient(base *rest.Config, dialer *Dialer, log *slog.Logger) (*rest.Config, error) {
	config := rest.CopyConfig(base)
	if config.Dial == nil {
		config.Dial = dialer.dial
	}
	client, err := rest.HTTPClientFor(config)
	if err != nil {
		return nil, err
	}
	server, _, err := rest.DefaultServerUrlFor(config)
	if err != nil {
		return nil, err
	}
	shared := &prober{client: client, url: server.JoinPath("readyz").String(), log: log}
	config.Wrap(func(next http.RoundTripper) http.RoundTripper { return patientTransport{next, shared} })
	return config, nil
}

// absent has the answers of a server that is starting or stopping, and of a balancer that has none.
var absent = []int{http.StatusBadGateway, http.StatusServiceUnavailable, http.StatusGatewayTimeout}

type patientTransport struct {
	next   http.RoundTripper
	prober *prober
}

func (t patientTransport) RoundTrip(request *http.Request) (*http.Response, error) {
	if request.Method != http.MethodGet || request.URL.Query().Get("watch") != "true" {
		return t.next.RoundTrip(request)
	}
	for {
		response, err := t.next.RoundTrip(request)
		if request.Context().Err() != nil || err == nil && !slices.Contains(absent, response.StatusCode) {
			return response, err
		}
		// If the server is well, the trouble is this watch's own, and its informer should report it and back off.
		if !t.prober.awaitReturn(request.Context(), response, err) {
			return response, err
		}
		if err == nil {
			_ = response.Body.Close() // It is only read from.
		}
	}
}

// WrappedRoundTripper lets client-go reach the transport underneath.
func (t patientTransport) WrappedRoundTripper() http.RoundTripper { return t.next }

// A prober asks for the server's health on behalf of all watches, so an outage costs two requests a second.
type prober struct {
	client *http.Client
	url    string
	log    *slog.Logger
	rounds singleflight.Group
}

// awaitReturn waits for the server to be ready, and reports whether there was anything to wait for.
func (p *prober) awaitReturn(ctx context.Context, response *http.Response, cause error) bool {
	if cause == nil {
		cause = errors.New(response.Status)
	}
	round := p.rounds.DoChan("", func() (any, error) {
		if p.ready() {
			return false, nil
		}
		p.log.Warn("Waiting for the API server", "err", cause)
		for deadline := time.Now().Add(longestWait); time.Now().Before(deadline); {
			if time.Sleep(probeInterval); p.ready() {
				p.log.Info("The API server is back")
				break
			}
		}
		return true, nil
	})
	select {
	case <-ctx.Done():
		return false
	case result := <-round:
		if waited, _ := result.Val.(bool); !waited {
			return false
		}
	}
	// The watches of all replicas should not come back in one instant.
	return ctxtime.Sleep(ctx, rand.N(probeInterval))
}

func (p *prober) ready() bool {
	ctx, cancel := context.WithTimeout(context.Background(), probeTimeout)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, p.url, nil)
	if err != nil {
		return false
	}
	response, err := p.client.Do(request)
	if err != nil {
		return false
	}
	defer response.Body.Close()
	return response.StatusCode == http.StatusOK
}
