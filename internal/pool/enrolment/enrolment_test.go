package enrolment

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/testutil"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/status"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/fake"

	enrolmentv1 "github.com/vmpool/vmpool/api/enrolment/v1"
	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/enrol"
	"github.com/vmpool/vmpool/internal/pki"
)

func shortCertificates(c *Config) { c.CertificateLifetime = 3 * time.Second }

func TestRacingReplicasAgreeOnKeys(t *testing.T) {
	kube := fake.NewClientset()
	fingerprints := make([]string, 4)
	var replicas sync.WaitGroup
	for i := range fingerprints {
		replicas.Go(func() {
			if keys, err := LoadKeys(t.Context(), kube, namespace, "blue"); assert.NoError(t, err) {
				fingerprints[i] = keys.CAFingerprint()
			}
		})
	}
	replicas.Wait()
	for _, fingerprint := range fingerprints {
		assert.Equal(t, fingerprints[0], fingerprint)
	}
}

func TestNewerKeysAreRefused(t *testing.T) {
	secret, err := newKeysSecret("blue")
	require.NoError(t, err)
	secret.Namespace, secret.Data[entryVersion] = namespace, []byte("2")
	_, err = LoadKeys(t.Context(), fake.NewClientset(secret), namespace, "blue")
	assert.ErrorContains(t, err, `vmpool-blue-keys: its format is version "2"`)
}

func TestJoin(t *testing.T) {
	metrics := prometheus.NewRegistry()
	p := startPool(t, "blue", func(c *Config) { c.Registerer = metrics })
	config := p.hostConfig("a")
	host, _ := p.startHost(config)

	assert.Equal(t, p.Keys.GossipKey(), host.GossipKey())
	assert.Equal(t, p.Seeds(), host.Seeds())
	assert.NoError(t, host.Err())
	assert.Equal(t, "127.0.0.2", p.enrolment("a").Address)
	_, err := p.dial("a", serverTLS(host))
	assert.NoError(t, err)
	assert.Contains(t, p.recorded(), "Normal Joined")
	assert.Equal(t, 1, testutil.CollectAndCount(metrics, "vmpool_enrolment_calls_total"))
	info, err := os.Stat(filepath.Join(config.StateDir, "identity", "credentials.json"))
	require.NoError(t, err)
	assert.Equal(t, os.FileMode(0o600), info.Mode())
}

func TestJoinRefusals(t *testing.T) {
	p := startPool(t, "blue")
	p.startHost(p.hostConfig("taken"))
	_, err := p.hosts.Create(t.Context(), &v1alpha1.VMHost{ObjectMeta: metav1.ObjectMeta{Name: "green"}, Spec: v1alpha1.VMHostSpec{Pool: "green"}}, metav1.CreateOptions{})
	require.NoError(t, err)
	for want, change := range map[string]func(*enrol.Config){
		"the join token is wrong":        func(c *enrol.Config) { c.Token = func() (string, error) { return "a-guess-of-enough-length", nil } },
		"the join token is empty":        func(c *enrol.Config) { c.Token = func() (string, error) { return "\n", nil } },
		"needs a join token":             func(c *enrol.Config) { c.Token = nil },
		"not have the given fingerprint": func(c *enrol.Config) { c.CAFingerprint = strings.Repeat("0", 64) },
		"fingerprint is not valid":       func(c *enrol.Config) { c.CAFingerprint = "abc" },
		`not a controller of pool "red"`: func(c *enrol.Config) { c.Pool = "red" },
		"held by another key":            func(c *enrol.Config) { c.Name = "taken" },
		"taken in another pool":          func(c *enrol.Config) { c.Name = "green" },
		"name is not valid":              func(c *enrol.Config) { c.Name = "../controller" },
		`claims to be node "taken"`:      func(c *enrol.Config) { c.Endpoints.NodeName = "taken" },
		"none of that node's internal":   func(c *enrol.Config) { c.Name, c.Endpoints.NodeName = "elsewhere", "elsewhere" },
		"not a unicast IP address":       func(c *enrol.Config) { c.Endpoints.Address = "0.0.0.0" },
		"port 70000":                     func(c *enrol.Config) { c.Endpoints.ApiPort = 70000 },
		"is not host:port":               func(c *enrol.Config) { c.Controllers = []string{"127.0.0.1"} },
	} {
		config := p.hostConfig("a")
		change(&config)
		assert.ErrorContains(t, p.refusal(config), want)
	}
	hosts, err := p.hosts.List(t.Context(), metav1.ListOptions{})
	require.NoError(t, err)
	assert.Len(t, hosts.Items, 2)
	assert.Contains(t, p.recorded(), `Warning JoinRefused Host "a" at 127.0.0.1: the join token is wrong`)
}

func TestTokenIsNotSentToAHostPosingAsController(t *testing.T) {
	p := startPool(t, "blue")
	var calls atomic.Int32
	impostor := grpc.NewServer(
		grpc.Creds(credentials.NewTLS(pki.ServerConfig(p.Keys.authority.Own(pki.Host("blue", "b")), nil))),
		grpc.UnknownServiceHandler(func(any, grpc.ServerStream) error { calls.Add(1); return nil }))
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	go func() { _ = impostor.Serve(listener) }()
	defer impostor.Stop()

	config := p.hostConfig("a")
	config.Controllers = []string{listener.Addr().String()}
	assert.ErrorContains(t, p.refusal(config), `the peer is host "b"`)
	config.Controllers = append(config.Controllers, p.address)
	p.startHost(config)
	assert.Zero(t, calls.Load())
}

// lossyHosts creates the VMHost but reports a failure, as a timed-out API call may.
type lossyHosts struct{ Hosts }

func (l lossyHosts) Create(ctx context.Context, host *v1alpha1.VMHost, options metav1.CreateOptions) (*v1alpha1.VMHost, error) {
	if _, err := l.Hosts.Create(ctx, host, options); err != nil {
		return nil, err
	}
	return nil, errors.New("the answer was lost")
}

func TestJoinWhoseAnswerWasLostIsRetried(t *testing.T) {
	p := startPool(t, "blue", func(c *Config) { c.Hosts = lossyHosts{c.Hosts} })
	host, _ := p.startHost(p.hostConfig("a"))
	_, err := p.dial("a", serverTLS(host))
	assert.NoError(t, err)
}

func TestRotatedTokenAdmitsNoMoreHosts(t *testing.T) {
	p := startPool(t, "blue")
	joined, late := p.hostConfig("a"), p.hostConfig("b")
	_, stop := p.startHost(joined)
	stop()

	old := p.token()
	require.NoError(t, p.Keys.secrets.Delete(t.Context(), JoinSecret("blue"), metav1.DeleteOptions{}))
	require.Eventually(t, func() bool { return p.token() != "" && p.token() != old }, patience, tick)
	assert.ErrorContains(t, p.refusal(late), "has been rotated")
	p.startHost(joined)
	p.startHost(p.hostConfig("b"))
}

func TestTokenWithALifetimeRotatesItself(t *testing.T) {
	p := startPool(t, "blue", func(c *Config) { c.TokenLifetime = time.Second })
	first := p.token()
	assert.Eventually(t, func() bool { return p.token() != first }, patience, tick)
}

func TestRenewalNeedsNoRestart(t *testing.T) {
	p := startPool(t, "blue", shortCertificates)
	host, _ := p.startHost(p.hostConfig("a"))
	server := serverTLS(host)
	seen := map[string]bool{}
	require.Eventually(t, func() bool {
		if certificate, err := p.dial("a", server); err == nil {
			seen[certificate.SerialNumber.String()] = true
		}
		return len(seen) > 1
	}, patience, 10*tick)
}

func TestExpiredHostStartsAloneAndComesBackWithoutAToken(t *testing.T) {
	p := startPool(t, "blue", shortCertificates)
	config := p.hostConfig("a")
	_, stop := p.startHost(config)
	stop()
	p.stop()

	config.Token, config.CAFingerprint = nil, ""
	host, stop := p.startHost(config)
	assert.Equal(t, p.Keys.GossipKey(), host.GossipKey())
	require.Eventually(t, func() bool { return host.Err() != nil }, patience, tick)
	_, err := p.dial("a", serverTLS(host))
	require.ErrorContains(t, err, "expired")
	stop()

	p.CertificateLifetime = time.Hour
	p.serve()
	config.Controllers, config.Endpoints.Address = []string{p.address}, "127.0.0.3"
	host, _ = p.startHost(config)
	require.Eventually(t, func() bool { return host.Err() == nil }, patience, tick)
	_, err = p.dial("a", serverTLS(host))
	assert.NoError(t, err)
	assert.Equal(t, "127.0.0.3", p.enrolment("a").Address)
}

func TestRemovedHostStaysOutUntilRestartedWithAToken(t *testing.T) {
	p := startPool(t, "blue", shortCertificates)
	config := p.hostConfig("a")
	removed, stop := p.startHost(config)
	before := p.enrolment("a")
	require.NoError(t, p.hosts.Delete(t.Context(), "a", metav1.DeleteOptions{}))
	require.Eventually(t, func() bool { return errors.Is(removed.Err(), enrol.ErrRemoved) }, patience, tick)
	stop()

	tokenless := config
	tokenless.Token = nil
	assert.ErrorIs(t, p.refusal(tokenless), enrol.ErrRemoved)

	p.startHost(config)
	assert.NotEqual(t, before.KeyFingerprint, p.enrolment("a").KeyFingerprint)
	_, err := p.dial("a", serverTLS(removed))
	assert.Error(t, err)
}

func TestRenewChecksTheCaller(t *testing.T) {
	p, other := startPool(t, "blue"), startPool(t, "blue")
	p.startHost(p.hostConfig("a"))
	for name, test := range map[string]struct {
		own  pki.Source
		want codes.Code
	}{
		"anonymous":    {nil, codes.Unauthenticated},
		"another CA":   {other.Keys.authority.Own(pki.Host("blue", "a")), codes.Unauthenticated},
		"a controller": {p.Keys.controller, codes.PermissionDenied},
		"another pool": {p.Keys.authority.Own(pki.Host("green", "a")), codes.PermissionDenied},
		"another key":  {p.Keys.authority.Own(pki.Host("blue", "a")), codes.NotFound},
	} {
		config := pki.ClientConfig(test.own, pki.IsUnder(p.Keys.CAFingerprint(), pki.Controller("blue")))
		connection, err := grpc.NewClient(p.address, grpc.WithTransportCredentials(credentials.NewTLS(config)), grpc.WithNoProxy())
		require.NoError(t, err)
		_, err = enrolmentv1.NewEnrolmentClient(connection).Renew(t.Context(), &enrolmentv1.RenewRequest{Endpoints: p.hostConfig("a").Endpoints})
		assert.Equal(t, test.want, status.Code(err), name)
		connection.Close()
	}
}

func TestStoredCredentialsAreNeverLostToBadSettings(t *testing.T) {
	p := startPool(t, "blue")
	config := p.hostConfig("a")
	_, stop := p.startHost(config)
	stop()
	path := filepath.Join(config.StateDir, "identity", "credentials.json")
	stored, err := os.ReadFile(path)
	require.NoError(t, err)
	unchanged := func(want []byte) {
		got, err := os.ReadFile(path)
		require.NoError(t, err)
		assert.Equal(t, want, got)
	}

	renamed, mistyped := config, config
	renamed.Name, mistyped.CAFingerprint = "b", strings.Repeat("0", 64)
	assert.ErrorContains(t, p.refusal(renamed), `belongs to host "a" of pool "blue"`)
	assert.ErrorIs(t, p.refusal(mistyped), pki.ErrOtherAuthority)
	unchanged(stored)

	for content, want := range map[string]string{`{"version": 2, "key": {}}`: "upgrade hostd", "{": "is damaged"} {
		require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
		assert.ErrorContains(t, p.refusal(config), want)
		unchanged([]byte(content))
	}
}

func TestHostJoinsAPoolWithNewKeys(t *testing.T) {
	old, rebuilt := startPool(t, "blue"), startPool(t, "blue")
	config := old.hostConfig("a")
	_, stop := old.startHost(config)
	stop()
	again := rebuilt.hostConfig("a")
	again.StateDir = config.StateDir
	host, _ := rebuilt.startHost(again)
	assert.Equal(t, rebuilt.Keys.GossipKey(), host.GossipKey())
}

// serverTLS shows the host's current certificate, as its gRPC server does.
func serverTLS(host *enrol.Identity) *tls.Config {
	own := func() (*tls.Certificate, error) { return host.PeerTLS("").GetClientCertificate(nil) }
	return pki.ServerConfig(own, host.Trust().ControllerOrHost)
}
