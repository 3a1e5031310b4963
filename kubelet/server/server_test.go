package server

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	authenticationv1 "k8s.io/api/authentication/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

type fakeBackend struct {
	pod     *corev1.Pod
	readLog func(context.Context, io.Writer) error
	// streams gets each stream as it is opened.
	streams chan *fakeStream
	usage   map[string]*hostv1.ReadUsageResponse
}

func newBackend() *fakeBackend {
	return &fakeBackend{streams: make(chan *fakeStream, 1), pod: &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "web", UID: "uid-1"},
		Spec:       corev1.PodSpec{Containers: []corev1.Container{{Name: "main"}}},
		Status:     corev1.PodStatus{ContainerStatuses: []corev1.ContainerStatus{{Name: "main", ContainerID: "id"}}},
	}}
}

func (b *fakeBackend) Pod(namespace, name string) (*corev1.Pod, bool) {
	return b.pod, namespace == b.pod.Namespace && name == b.pod.Name
}

func (b *fakeBackend) Pods() []*corev1.Pod { return []*corev1.Pod{b.pod} }

func (b *fakeBackend) ReadLog(ctx context.Context, _ *corev1.Pod, _ *hostv1.ReadLogRequest, out io.Writer) error {
	return b.readLog(ctx, out)
}

func (b *fakeBackend) OpenStream(ctx context.Context, _ *corev1.Pod, target *podv1.StreamTarget) (Stream, error) {
	stream := &fakeStream{ctx, target, make(chan *podv1.StreamInput), make(chan *podv1.StreamOutput)}
	b.streams <- stream
	return stream, nil
}

func (b *fakeBackend) Usage(context.Context) map[string]*hostv1.ReadUsageResponse { return b.usage }

// issue signs a certificate with the issuer, or makes a CA if that is nil.
func issue(t *testing.T, issuer *tls.Certificate, name string, usage x509.ExtKeyUsage) *tls.Certificate {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	require.NoError(t, err)
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: name}, NotAfter: time.Now().Add(time.Hour), IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
		IsCA: issuer == nil, BasicConstraintsValid: true, ExtKeyUsage: []x509.ExtKeyUsage{usage},
	}
	if issuer == nil {
		issuer = &tls.Certificate{Leaf: template, PrivateKey: key}
	}
	der, err := x509.CreateCertificate(rand.Reader, template, issuer.Leaf, key.Public(), issuer.PrivateKey)
	require.NoError(t, err)
	leaf, err := x509.ParseCertificate(der)
	require.NoError(t, err)
	return &tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key, Leaf: leaf}
}

func newCA(t *testing.T) *tls.Certificate { return issue(t, nil, "ca", x509.ExtKeyUsageAny) }

func pemOf(certificate *tls.Certificate) []byte {
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate.Leaf.Raw})
}

type fixture struct {
	*fakeBackend
	t   *testing.T
	ca  *tls.Certificate
	url string
}

// serve knows every token but "unknown" as the user of that name. "admin" may do anything, and
// any other user what its name says, as in "get stats".
func serve(t *testing.T, clientCAFile string) *fixture {
	f := &fixture{fakeBackend: newBackend(), t: t, ca: newCA(t)}
	client := fake.NewSimpleClientset(&corev1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{Namespace: metav1.NamespaceSystem, Name: clientCAConfigMap},
		Data:       map[string]string{clientCAKey: string(pemOf(f.ca))},
	})
	client.PrependReactor("create", "*", func(action clienttesting.Action) (bool, runtime.Object, error) {
		object := action.(clienttesting.CreateAction).GetObject()
		switch review := object.(type) {
		case *authenticationv1.TokenReview:
			review.Status.Authenticated, review.Status.User.Username = review.Spec.Token != "unknown", review.Spec.Token
		case *authorizationv1.SubjectAccessReview:
			user, asked := review.Spec.User, review.Spec.ResourceAttributes
			if user == "undecidable" {
				return true, nil, errors.New("the API server is down")
			}
			review.Status.Allowed = asked.Resource == "nodes" && asked.Name == "vmpool-a" && (user == "admin" || user == asked.Verb+" "+asked.Subresource)
		}
		return true, object, nil
	})
	serving := issue(t, f.ca, "server", x509.ExtKeyUsageServerAuth)
	server, err := New(Config{
		Client: client, NodeName: "vmpool-a", ClientCAFile: clientCAFile, Backend: f.fakeBackend,
		GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return serving, nil },
		Logger:         slog.New(slog.DiscardHandler), Registerer: prometheus.NewRegistry(),
	})
	require.NoError(t, err)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	f.url = "https://" + listener.Addr().String()
	ended := make(chan error)
	go func() { ended <- server.Serve(t.Context(), listener) }()
	t.Cleanup(func() { assert.NoError(t, <-ended) })
	return f
}

func (f *fixture) open(path, token string, certificate *tls.Certificate) (int, io.ReadCloser) {
	config := &tls.Config{RootCAs: x509.NewCertPool()}
	config.RootCAs.AddCert(f.ca.Leaf)
	if certificate != nil {
		config.Certificates = []tls.Certificate{*certificate}
	}
	request, err := http.NewRequestWithContext(f.t.Context(), http.MethodGet, f.url+path, nil)
	require.NoError(f.t, err)
	if token != "" {
		request.Header.Set("Authorization", "Bearer "+token)
	}
	response, err := (&http.Transport{TLSClientConfig: config, DisableKeepAlives: true}).RoundTrip(request)
	require.NoError(f.t, err)
	return response.StatusCode, response.Body
}

func (f *fixture) get(path, token string) (int, string) {
	code, body := f.open(path, token, nil)
	defer body.Close()
	text, err := io.ReadAll(body)
	require.NoError(f.t, err)
	return code, string(text)
}

func (f *fixture) codeWith(certificate *tls.Certificate) int {
	code, body := f.open("/healthz", "", certificate)
	require.NoError(f.t, body.Close())
	return code
}

func TestEveryRouteNeedsAnIdentityAndItsOwnPermission(t *testing.T) {
	f := serve(t, "")
	f.readLog = func(context.Context, io.Writer) error { return nil }
	for path, permitted := range map[string][]string{
		"/containerLogs/shop/web/main": {"get proxy"},
		"/exec/shop/web/main":          {"create proxy"},
		"/attach/shop/web/uid-1/main":  {"create proxy"},
		"/portForward/shop/web":        {"create proxy"},
		"/pods":                        {"get pods", "get proxy"},
		"/runningpods/":                {"get pods", "get proxy"},
		"/stats/summary":               {"get stats"},
		"/metrics/resource":            {"get metrics"},
		"/no/such/path":                {"get proxy"},
	} {
		for token, want := range map[string]int{"": http.StatusUnauthorized, "unknown": http.StatusUnauthorized, "undecidable": http.StatusInternalServerError} {
			code, _ := f.get(path, token)
			assert.Equal(t, want, code, "%s as %q", path, token)
		}
		var admitted []string
		for _, user := range []string{"nobody", "get proxy", "create proxy", "get pods", "get stats", "get metrics"} {
			if code, _ := f.get(path, user); code != http.StatusForbidden {
				admitted = append(admitted, user)
			}
		}
		assert.ElementsMatch(t, permitted, admitted, path)
	}
	_, pods := f.get("/pods", "admin")
	assert.Contains(t, pods, `"uid":"uid-1"`)
}

func TestClientCertificates(t *testing.T) {
	f := serve(t, "")
	assert.Equal(t, http.StatusOK, f.codeWith(issue(t, f.ca, "admin", x509.ExtKeyUsageClientAuth)))
	assert.Equal(t, http.StatusForbidden, f.codeWith(issue(t, f.ca, "nobody", x509.ExtKeyUsageClientAuth)))
	assert.Equal(t, http.StatusUnauthorized, f.codeWith(issue(t, f.ca, "admin", x509.ExtKeyUsageServerAuth)))
	assert.Equal(t, http.StatusUnauthorized, f.codeWith(issue(t, newCA(t), "admin", x509.ExtKeyUsageClientAuth)))
}

func TestTheClientCAFileIsFollowed(t *testing.T) {
	file := filepath.Join(t.TempDir(), "ca.crt")
	_, err := New(Config{ClientCAFile: file})
	assert.ErrorContains(t, err, file)

	first, second := newCA(t), newCA(t)
	require.NoError(t, os.WriteFile(file, pemOf(first), 0o600))
	f := serve(t, file)
	admin := func(ca *tls.Certificate) int { return f.codeWith(issue(t, ca, "admin", x509.ExtKeyUsageClientAuth)) }
	assert.Equal(t, http.StatusOK, admin(first))
	assert.Equal(t, http.StatusUnauthorized, admin(f.ca))

	require.NoError(t, os.WriteFile(file, []byte("half written"), 0o600))
	assert.Equal(t, http.StatusOK, admin(first))
	require.NoError(t, os.WriteFile(file, pemOf(second), 0o600))
	assert.Equal(t, http.StatusOK, admin(second))
	assert.Equal(t, http.StatusUnauthorized, admin(first))
}

func TestUnknownPodsAndContainersAreNotFound(t *testing.T) {
	f := serve(t, "")
	for _, path := range []string{"/containerLogs/shop/other/main", "/containerLogs/shop/web/other", "/exec/shop/web/uid-2/main?output=1&command=true"} {
		code, _ := f.get(path, "admin")
		assert.Equal(t, http.StatusNotFound, code, path)
	}
}
