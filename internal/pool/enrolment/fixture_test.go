package enrolment

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"log/slog"
	"net"
	"net/netip"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/fake"
	"k8s.io/client-go/tools/record"

	enrolmentv1 "github.com/vmpool/vmpool/api/enrolment/v1"
	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/enrol"
	"github.com/vmpool/vmpool/internal/pool/vmhosts/vmhoststest"
)

const (
	namespace = "vmpool-system"
	patience  = 30 * time.Second
	tick      = 10 * time.Millisecond
)

// testPool is one controller's enrolment service, which the tests join with the real client.
type testPool struct {
	*testing.T
	Config
	hosts   *vmhoststest.Client
	events  *record.FakeRecorder
	address string
	stop    func()
}

func startPool(t *testing.T, name string, adjust ...func(*Config)) *testPool {
	keys, err := LoadKeys(t.Context(), fake.NewClientset(), namespace, name)
	require.NoError(t, err)
	p := &testPool{T: t, hosts: vmhoststest.NewClient(), events: record.NewFakeRecorder(1000)}
	p.Config = Config{
		NodeAddresses: func(name string) []netip.Addr {
			return map[string][]netip.Addr{"elsewhere": {netip.MustParseAddr("198.51.100.9")}}[name]
		},
		Keys: keys, Hosts: p.hosts, Recorder: p.events, Logger: slog.New(slog.DiscardHandler),
		Seeds: func() []string { return []string{"127.0.0.1:7947"} },
	}
	for _, change := range adjust {
		change(&p.Config)
	}
	p.serve()
	require.Eventually(t, func() bool { return p.token() != "" }, patience, tick)
	return p
}

func (p *testPool) serve() {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(p, err)
	p.address = listener.Addr().String()
	ctx, cancel := context.WithCancel(context.Background())
	served, config := make(chan error), p.Config
	go func() { served <- Serve(ctx, listener, config) }()
	p.stop = sync.OnceFunc(func() {
		cancel()
		assert.NoError(p, <-served)
	})
	p.Cleanup(p.stop)
}

func (p *testPool) token() string {
	secret, err := p.Keys.secrets.Get(p.Context(), JoinSecret(p.Keys.pool), metav1.GetOptions{})
	if err != nil {
		return ""
	}
	return string(secret.Data[entryToken])
}

func (p *testPool) hostConfig(name string) enrol.Config {
	token := p.token()
	return enrol.Config{
		StateDir: p.TempDir(), Pool: p.Keys.pool, Name: name, Controllers: []string{p.address},
		Token:         func() (string, error) { return token + "\r\n", nil },
		CAFingerprint: p.Keys.CAFingerprint(),
		Endpoints:     &enrolmentv1.Endpoints{Address: "127.0.0.2", ApiPort: 7443, KeeperPort: 7446, GossipPort: 7947},
		Logger:        p.Logger,
	}
}

func (p *testPool) startHost(config enrol.Config) (identity *enrol.Identity, stop func()) {
	p.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), 2*patience)
	p.Cleanup(cancel)
	identity, err := enrol.Start(ctx, config)
	require.NoError(p, err)
	stop = func() {
		cancel()
		<-identity.Done()
	}
	p.Cleanup(stop)
	return identity, stop
}

func (p *testPool) refusal(config enrol.Config) error {
	ctx, cancel := context.WithTimeout(p.Context(), patience)
	defer cancel()
	_, err := enrol.Start(ctx, config)
	require.NoError(p, ctx.Err(), "a refusal must be final")
	return err
}

func (p *testPool) enrolment(name string) v1alpha1.Enrolment {
	host, err := p.hosts.Get(p.Context(), name, metav1.GetOptions{})
	require.NoError(p, err)
	return host.Spec.Enrolment
}

// dial connects to a host as the controller does, and returns the certificate that it shows.
func (p *testPool) dial(name string, server *tls.Config) (*x509.Certificate, error) {
	listener, err := tls.Listen("tcp", "127.0.0.1:0", server)
	require.NoError(p, err)
	defer listener.Close()
	go func() {
		if conn, err := listener.Accept(); err == nil {
			_, _ = conn.Write([]byte{1})
			conn.Close()
		}
	}()
	conn, err := tls.Dial("tcp", listener.Addr().String(), p.Keys.HostTLS(name, p.enrolment(name).KeyFingerprint))
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	_, err = conn.Read(make([]byte, 1))
	return conn.ConnectionState().PeerCertificates[0], err
}

func (p *testPool) recorded() (events string) {
	for len(p.events.Events) > 0 {
		events += <-p.events.Events + "\n"
	}
	return events
}
