// Package enrol joins a host to its pool, and keeps its certificate fresh.
package enrol

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net"
	"os"
	"slices"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"google.golang.org/grpc"

	enrolmentv1 "github.com/vmpool/vmpool/api/enrolment/v1"
	"github.com/vmpool/vmpool/internal/ctxtime"
	"github.com/vmpool/vmpool/internal/pki"
)

const (
	// startTimeout is how long a host that has credentials waits for a controller before it starts without.
	startTimeout = 3 * time.Second
	// A renewal also brings fresh seeds and news of a removal, so it comes long before expiry.
	maxRenewalInterval = 10 * time.Minute
	minRetry           = 250 * time.Millisecond
	maxRetry           = 10 * time.Second
)

// Config is who a host is and how it finds its pool.
type Config struct {
	// StateDir is hostd's. The credentials live in its subdirectory "identity".
	StateDir string
	Pool     string
	Name     string
	// Controllers are host:port addresses of the enrolment service.
	Controllers []string
	// Token returns the join token. It and CAFingerprint are needed only to join.
	Token         func() (string, error)
	CAFingerprint string
	Endpoints     *enrolmentv1.Endpoints
	Logger        *slog.Logger
	Registerer    prometheus.Registerer
}

// Identity is a host's membership of its pool.
type Identity struct {
	config        Config
	host          pki.Identity
	dir           string
	caFingerprint string
	current       atomic.Pointer[credentials]
	removed       atomic.Bool
	// confirmed is set once the pool has accepted this process. Until then a removed host joins
	// again with its token; afterwards it does not, or removing a running host would do nothing.
	confirmed bool
	attempts  *prometheus.CounterVec
	done      chan struct{}
}

// Start returns once the host has credentials, and renews them until ctx ends. A host that has
// none waits for a controller; one that has them starts even if no controller answers. Start
// fails when the pool refuses the host, and says why.
func Start(ctx context.Context, config Config) (*Identity, error) {
	identity, err := open(config)
	if err != nil {
		return nil, err
	}
	if identity.current.Load() == nil {
		err = identity.awaitJoin(ctx)
	} else {
		err = identity.resume(ctx)
	}
	if err != nil {
		return nil, fmt.Errorf("join pool %s: %w", config.Pool, err)
	}
	promauto.With(config.Registerer).NewGaugeFunc(prometheus.GaugeOpts{
		Name: "vmpool_host_certificate_expiry_timestamp_seconds",
		Help: "When this host's certificate expires.",
	}, func() float64 { return float64(identity.current.Load().certificate.NotAfter.Unix()) })
	go identity.keepFresh(ctx)
	return identity, nil
}

func open(config Config) (*Identity, error) {
	config.Logger = cmp.Or(config.Logger, slog.Default())
	if len(config.Controllers) == 0 {
		return nil, errors.New("no controller address is set")
	}
	for _, address := range config.Controllers {
		if _, _, err := net.SplitHostPort(address); err != nil {
			return nil, fmt.Errorf("controller address %q is not host:port, such as pool.example.com:7444", address)
		}
	}
	identity := &Identity{
		config: config,
		host:   pki.Host(config.Pool, config.Name),
		dir:    identityDir(config.StateDir),
		done:   make(chan struct{}),
		attempts: promauto.With(config.Registerer).NewCounterVec(prometheus.CounterOpts{
			Name: "vmpool_host_enrolment_attempts_total",
			Help: "Attempts to join or to renew the certificate, by result: ok, unreachable, removed or failed.",
		}, []string{"result"}),
	}
	if config.CAFingerprint != "" {
		var err error
		if identity.caFingerprint, err = pki.ParseFingerprint(config.CAFingerprint); err != nil {
			return nil, fmt.Errorf("the CA's fingerprint is not valid: %w", err)
		}
	}
	// Confined VMMs pass through the state directory, but never into this one.
	if err := errors.Join(os.MkdirAll(config.StateDir, 0o755), os.MkdirAll(identity.dir, 0o700)); err != nil {
		return nil, err
	}
	stored, err := loadCredentials(identity.dir)
	if err != nil || stored == nil {
		return identity, err
	}
	if owner, err := pki.IdentityOf(stored.certificate); err != nil || owner != identity.host {
		return nil, fmt.Errorf("%s belongs to %s, not %s: restore that name and pool, or drain and remove that host and then delete the directory", identity.dir, owner, identity.host)
	}
	storedFingerprint := pki.Fingerprint(stored.ca)
	if identity.caFingerprint = cmp.Or(identity.caFingerprint, storedFingerprint); identity.caFingerprint == storedFingerprint {
		identity.current.Store(stored)
	} else {
		config.Logger.Warn("the stored certificate is from another CA than the configured one; joining again", "stored", storedFingerprint)
	}
	return identity, nil
}

func (i *Identity) awaitJoin(ctx context.Context) error {
	for delay := minRetry; ; delay = min(2*delay, maxRetry/4) {
		err := i.refresh(ctx)
		if !errors.Is(err, errUnreachable) {
			return err
		}
		i.config.Logger.Warn("waiting to join the pool", "error", err)
		if !sleep(ctx, delay) {
			return errors.Join(ctx.Err(), err)
		}
	}
}

// resume tells the pool where a host that has joined before now listens.
func (i *Identity) resume(ctx context.Context) error {
	brief, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	err := i.refresh(brief)
	if errors.Is(err, ErrRemoved) {
		if errors.Is(err, errUnreachable) {
			return i.awaitJoin(ctx)
		}
		return err
	}
	if err != nil {
		i.config.Logger.Warn("starting with the stored certificate", "error", err)
	}
	return nil
}

func (i *Identity) keepFresh(ctx context.Context) {
	defer close(i.done)
	delay, retry := minRetry, minRetry
	if i.confirmed {
		delay = i.renewalInterval()
	}
	for sleep(ctx, delay) {
		err := i.refresh(ctx)
		switch {
		case err == nil:
			delay, retry = i.renewalInterval(), minRetry
		case errors.Is(err, ErrRemoved) && i.confirmed:
			i.config.Logger.Error("to join again, restart hostd with a valid join token", "error", err)
			delay = maxRenewalInterval
		case ctx.Err() == nil:
			i.config.Logger.Warn("cannot renew the certificate", "expires", i.current.Load().certificate.NotAfter, "error", err)
			delay, retry = retry, min(2*retry, maxRetry)
		}
	}
}

func (i *Identity) renewalInterval() time.Duration {
	return max(minRetry, min(time.Until(i.current.Load().certificate.NotAfter)/3, maxRenewalInterval))
}

// refresh obtains fresh credentials, stores them, and starts to use them.
func (i *Identity) refresh(ctx context.Context) error {
	fresh, err := i.obtain(ctx)
	if err == nil {
		err = fresh.save(i.dir)
	}
	result := "failed"
	switch {
	case err == nil:
		result, i.confirmed = "ok", true
		i.current.Store(fresh)
		i.removed.Store(false)
	case errors.Is(err, ErrRemoved):
		result = "removed"
		i.removed.Store(true)
	case errors.Is(err, errUnreachable):
		result = "unreachable"
	}
	i.attempts.WithLabelValues(result).Inc()
	return err
}

func (i *Identity) obtain(ctx context.Context) (*credentials, error) {
	current := i.current.Load()
	if current == nil {
		return i.join(ctx)
	}
	fresh, err := i.renew(ctx, current)
	if !errors.Is(err, ErrRemoved) || i.confirmed {
		return fresh, err
	}
	// The join takes a new key, so the removed certificate stays dead.
	if fresh, err = i.join(ctx); err != nil {
		return nil, fmt.Errorf("%w, and cannot join again: %w", ErrRemoved, err)
	}
	return fresh, nil
}

// ServerOptions secures hostd's gRPC server. This pool's controllers may call every service but
// the named ones, which are for its hosts alone. It always shows the newest certificate.
func (i *Identity) ServerOptions(hostServices ...string) []grpc.ServerOption {
	return i.Trust().HostServerOptions(i.own, hostServices...)
}

// PeerTLS returns the configuration for dialling another host of the pool.
func (i *Identity) PeerTLS(host string) *tls.Config {
	return pki.ClientConfig(i.own, pki.Is(i.current.Load().ca, pki.Host(i.config.Pool, host)))
}

// Trust tells the pool's controllers and hosts by their certificates.
func (i *Identity) Trust() pki.Trust { return pki.Trust{CA: i.current.Load().ca, Pool: i.config.Pool} }

func (i *Identity) own() (*tls.Certificate, error) { return i.current.Load().source() }

// GossipKey returns the key that encrypts the pool's gossip.
func (i *Identity) GossipKey() []byte { return i.current.Load().gossipKey }

// Seeds returns the gossip members that a controller last named.
func (i *Identity) Seeds() []string { return slices.Clone(i.current.Load().seeds) }

// Err says why controllers cannot use this host's certificate, or is nil. It suits a readiness check.
func (i *Identity) Err() error {
	if i.removed.Load() {
		return ErrRemoved
	}
	if expiry := i.current.Load().certificate.NotAfter; time.Now().After(expiry) {
		return fmt.Errorf("this host's certificate expired at %s, and no controller has renewed it yet", expiry.Format(time.RFC3339))
	}
	return nil
}

// Done is closed once Start's context has ended and nothing more will be written.
func (i *Identity) Done() <-chan struct{} { return i.done }

// sleep waits for between half the delay and all of it, so that hosts do not call in step.
func sleep(ctx context.Context, delay time.Duration) bool {
	return ctxtime.Sleep(ctx, delay/2+rand.N(delay/2))
}
