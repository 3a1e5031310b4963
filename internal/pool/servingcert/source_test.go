package servingcert

import (
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	certificatesv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"
	"k8s.io/client-go/util/keyutil"
)

const address = "192.0.2.1"

func start(t *testing.T, config Config) *Source {
	config.NodeName, config.Address, config.Logger = "vmpool-a", netip.MustParseAddr(address), slog.New(slog.DiscardHandler)
	source, err := Start(t.Context(), config)
	require.NoError(t, err)
	return source
}

func leaf(t *testing.T, source *Source) *x509.Certificate {
	certificate, err := source.GetCertificate(nil)
	require.NoError(t, err)
	require.NoError(t, certificate.Leaf.VerifyHostname(address))
	return certificate.Leaf
}

func encode(der []byte) []byte {
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})
}

func TestContradictorySettingsAreRefused(t *testing.T) {
	ip := netip.MustParseAddr(address)
	for want, config := range map[string]Config{
		"together":            {Address: ip, CertFile: "a"},
		"not both":            {Address: ip, CertFile: "a", KeyFile: "b", RequestCSR: true},
		"needs --serving-csr": {Address: ip, ApproveCSR: true},
		"--address":           {},
		"absent.crt":          {Address: ip, CertFile: "absent.crt", KeyFile: "absent.key"},
	} {
		_, err := Start(t.Context(), config)
		assert.ErrorContains(t, err, want)
	}
}

func TestFilesAreReloadedOnceBothHaveChanged(t *testing.T) {
	dir := t.TempDir()
	config := Config{CertFile: filepath.Join(dir, "tls.crt"), KeyFile: filepath.Join(dir, "tls.key")}
	synctest.Test(t, func(t *testing.T) {
		first, second := start(t, Config{}), start(t, Config{})
		writeCert := func(from *Source) {
			require.NoError(t, os.WriteFile(config.CertFile, encode(leaf(t, from).Raw), 0o600))
		}
		writeKey := func(from *Source) {
			key, err := keyutil.MarshalPrivateKeyToPEM(from.current.Load().PrivateKey)
			require.NoError(t, err)
			require.NoError(t, os.WriteFile(config.KeyFile, key, 0o600))
		}
		writeCert(first)
		writeKey(first)
		source := start(t, config)

		writeCert(second)
		time.Sleep(2 * reloadInterval)
		assert.True(t, leaf(t, source).Equal(leaf(t, first)))
		writeKey(second)
		time.Sleep(2 * reloadInterval)
		assert.True(t, leaf(t, source).Equal(leaf(t, second)))
	})
}

// signer plays the cluster, on synctest's simulated clock.
type signer struct {
	t       *testing.T
	client  *fake.Clientset
	created chan string
}

func newSigner(t *testing.T) signer {
	s := signer{t, fake.NewSimpleClientset(), make(chan string, 10)}
	s.client.PrependReactor("create", "*", func(action clienttesting.Action) (bool, runtime.Object, error) {
		request := action.(clienttesting.CreateAction).GetObject().(*certificatesv1.CertificateSigningRequest)
		request.Name = request.GenerateName + rand.Text()
		s.created <- request.Name
		return true, request, s.client.Tracker().Add(request)
	})
	return s
}

func (s signer) next() *certificatesv1.CertificateSigningRequest {
	name := <-s.created
	synctest.Wait()
	request, err := s.client.CertificatesV1().CertificateSigningRequests().Get(s.t.Context(), name, metav1.GetOptions{})
	require.NoError(s.t, err)
	return request
}

// answer deletes the request afterwards, since the fake's watches ignore selectors.
func (s signer) answer(request *certificatesv1.CertificateSigningRequest, verdict certificatesv1.RequestConditionType) {
	block, _ := pem.Decode(request.Spec.Request)
	parsed, err := x509.ParseCertificateRequest(block.Bytes)
	require.NoError(s.t, err)
	ca := start(s.t, Config{}).current.Load()
	template := &x509.Certificate{Subject: parsed.Subject, IPAddresses: parsed.IPAddresses, NotBefore: time.Now(), NotAfter: time.Now().Add(100 * time.Hour)}
	der, err := x509.CreateCertificate(rand.Reader, template, ca.Leaf, parsed.PublicKey, ca.PrivateKey)
	require.NoError(s.t, err)
	request.Status.Conditions = []certificatesv1.CertificateSigningRequestCondition{{Type: verdict, Status: corev1.ConditionTrue}}
	request.Status.Certificate = encode(der)
	requests := s.client.CertificatesV1().CertificateSigningRequests()
	_, err = requests.UpdateStatus(s.t.Context(), request, metav1.UpdateOptions{})
	require.NoError(s.t, err)
	time.Sleep(minRetry / 2)
	require.NoError(s.t, requests.Delete(s.t.Context(), request.Name, metav1.DeleteOptions{}))
}

func TestARequestWaitsForApprovalAndIsRenewed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cluster := newSigner(t)
		source := start(t, Config{Client: cluster.client, RequestCSR: true})
		request := cluster.next()
		assert.Empty(t, request.Status.Conditions)
		assert.Equal(t, certificatesv1.KubeletServingSignerName, request.Spec.SignerName)

		cluster.answer(request, certificatesv1.CertificateDenied)
		assert.Equal(t, "CN=vmpool-a", leaf(t, source).Subject.String(), "still self-signed")

		cluster.answer(cluster.next(), certificatesv1.CertificateApproved)
		first := leaf(t, source)
		assert.Equal(t, "CN=system:node:vmpool-a,O=system:nodes", first.Subject.String())

		request = cluster.next()
		assert.InDelta(t, 80, time.Since(first.NotBefore).Hours(), 10.1)
		assert.True(t, first.Equal(leaf(t, source)))
		cluster.answer(request, certificatesv1.CertificateApproved)
		assert.NotEqual(t, first.PublicKey, leaf(t, source).PublicKey)
	})
}

func TestOnlyOurOwnRequestIsApproved(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cluster := newSigner(t)
		start(t, Config{Client: cluster.client, RequestCSR: true})
		lookalike := cluster.next()
		start(t, Config{Client: cluster.client, RequestCSR: true, ApproveCSR: true})
		own := cluster.next()
		require.Len(t, own.Status.Conditions, 1)
		assert.Equal(t, certificatesv1.CertificateApproved, own.Status.Conditions[0].Type)

		lookalike, err := cluster.client.CertificatesV1().CertificateSigningRequests().Get(t.Context(), lookalike.Name, metav1.GetOptions{})
		require.NoError(t, err)
		assert.Empty(t, lookalike.Status.Conditions)
	})
}
