package keeper

import (
	"crypto"
	"crypto/tls"
	"encoding/json"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"

	keeperv1 "github.com/vmpool/vmpool/api/keeper/v1"
	"github.com/vmpool/vmpool/internal/atomicfile"
	"github.com/vmpool/vmpool/internal/pki"
)

const poolName = "ours"

// member is a host's state directory, with credentials as hostd stores them.
type member struct {
	witness
	t        *testing.T
	ca       *pki.Authority
	key      crypto.Signer
	stateDir string
}

func newAuthority(t *testing.T) *pki.Authority {
	ca, err := pki.NewAuthority(poolName)
	require.NoError(t, err)
	return ca
}

func freeAddress(t *testing.T) netip.AddrPort {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer listener.Close()
	return netip.MustParseAddrPort(listener.Addr().String())
}

func newMember(t *testing.T, ca *pki.Authority, name string) *member {
	m := &member{witness: witness{Name: name, Address: freeAddress(t)}, t: t, ca: ca, stateDir: t.TempDir()}
	require.NoError(t, os.Mkdir(filepath.Join(m.stateDir, "identity"), 0o700))
	m.join(time.Hour)
	return m
}

// join gives the host a new key and certificate.
func (m *member) join(lifetime time.Duration) {
	var err error
	m.key, err = pki.NewKey()
	require.NoError(m.t, err)
	certificate, err := m.ca.Issue(pki.Host(poolName, m.Name), m.key.Public(), lifetime)
	require.NoError(m.t, err)
	key, err := pki.EncodeKey(m.key)
	require.NoError(m.t, err)
	content, err := json.Marshal(map[string]any{
		"version": 1, "key": string(key),
		"certificate": string(pki.EncodeCertificate(certificate)), "ca": string(pki.EncodeCertificate(m.ca.Certificate())),
	})
	require.NoError(m.t, err)
	require.NoError(m.t, atomicfile.Write(filepath.Join(m.stateDir, "identity", "credentials.json"), content, 0o600))
	m.KeyFingerprint = pki.Fingerprint(certificate)
}

// dialAs connects to the host's keeper with a certificate from ca.
func (m *member) dialAs(ca *pki.Authority, caller pki.Identity, lifetime time.Duration) keeperv1.KeeperClient {
	key, err := pki.NewKey()
	require.NoError(m.t, err)
	certificate, err := ca.Issue(caller, key.Public(), lifetime)
	require.NoError(m.t, err)
	config := pki.ClientConfig(func() (*tls.Certificate, error) {
		return &tls.Certificate{Certificate: [][]byte{certificate.Raw}, PrivateKey: key}, nil
	}, pki.Is(m.ca.Certificate(), pki.Host(poolName, m.Name)))
	conn, err := grpc.NewClient("passthrough:///"+m.Address.String(), grpc.WithNoProxy(), grpc.WithTransportCredentials(credentials.NewTLS(config)))
	require.NoError(m.t, err)
	m.t.Cleanup(func() { _ = conn.Close() })
	return keeperv1.NewKeeperClient(conn)
}

func (m *member) leader() keeperv1.KeeperClient {
	return m.dialAs(m.ca, pki.Controller(poolName), time.Hour)
}
