//go:build e2e

package e2e

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/status"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vmpool/vmpool/api"
	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/internal/devcluster"
	"github.com/vmpool/vmpool/internal/pki"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

// bareHost is a machine outside the cluster that has hostd from the Debian package.
type bareHost struct {
	*harness.Env
	name string
	// dist holds what `make dist` builds.
	dist string
}

func newBareHost(e *harness.Env) bareHost {
	dist, err := os.MkdirTemp(string(e.Dir), "dist-")
	require.NoError(e.T, err)
	e.T.Cleanup(func() { _ = os.RemoveAll(dist) })
	build := exec.Command("bin/vmpool-build", "dist", "--out", dist)
	build.Dir = harness.Checkout()
	e.Must(build)

	name, err := e.AddBareMachine(e.T.Context())
	require.NoError(e.T, err)
	e.T.Cleanup(func() {
		assert.NoError(e.T, e.RemoveMachine(context.Background(), name))
		e.Kubectl("delete", "vmhost", name, "--ignore-not-found")
	})
	host := bareHost{Env: e, name: name, dist: dist}
	e.On(name, "dpkg", "--install", host.built("*.deb"))
	settings := fmt.Sprintf("allow-emulation: true\ncpu: 2\nmemory: 1Gi\ndisk: 20Gi\nlabels: {kind: bare}\nregistry-ca-file: %s\n", e.Dir.CAFile())
	e.On(name, "sh", "-c", `printf %s "$1" > /etc/vmpool/hostd.yaml`, "sh", settings)
	return host
}

func (h bareHost) built(pattern string) string {
	matches, err := filepath.Glob(filepath.Join(h.dist, pattern))
	require.NoError(h.T, err)
	require.Len(h.T, matches, 1)
	return matches[0]
}

// join runs vmpool-join, and returns the command of the unit that it would have started: the dev
// cluster's machines have no systemd.
func (h bareHost) join(pool string, joining devcluster.Joining) *exec.Cmd {
	h.On(h.name, "ln", "-sf", "/bin/true", "/usr/local/bin/systemctl")
	join := h.CommandOn(h.name, "vmpool-join", pool, strings.Join(joining.Controllers, ","), joining.CAFingerprint)
	join.Stdin = strings.NewReader(joining.Token)
	h.Must(join)

	unit := h.On(h.name, "cat", "/usr/lib/systemd/system/vmpool-hostd.service")
	setting := func(key string) string {
		return regexp.MustCompile(`(?m)^` + key + `=-?(.*)$`).FindStringSubmatch(unit)[1]
	}
	variables := strings.Fields(h.On(h.name, "cat", setting("EnvironmentFile")))
	// Like systemd, the outer shell stays as hostd's parent, in another mount namespace.
	command := append([]string{"sh", "-c", `cd / && unshare --mount env "$@"; exit`, "sh"}, variables...)
	return h.CommandOn(h.name, append(command, strings.Fields(setting("ExecStart"))...)...)
}

func (h bareHost) start(hostd *exec.Cmd) {
	log, err := os.Create(filepath.Join(h.Dir.Logs(), h.name+".hostd.log"))
	require.NoError(h.T, err)
	defer log.Close()
	hostd.Stdout, hostd.Stderr = log, log
	require.NoError(h.T, hostd.Start())
	h.T.Cleanup(func() {
		_ = hostd.Process.Kill()
		_ = hostd.Wait()
	})
	awaitHostReady(h.Env, h.name)
}

func awaitHostReady(e *harness.Env, name string) {
	e.T.Helper()
	expectKubectl(e, "True", "get", "vmhost", name, `--output=jsonpath={.status.conditions[?(@.type=="Ready")].status}`)
}

// callAs makes one of the leader's calls from this host to another.
func (h bareHost) callAs(own pki.Source, other string, ca *pki.Authority) error {
	machine, err := h.Machine(h.T.Context(), other)
	require.NoError(h.T, err)
	conn, err := grpc.NewClient(netip.AddrPortFrom(machine.Address, 7443).String(), grpc.WithNoProxy(),
		grpc.WithTransportCredentials(credentials.NewTLS(pki.ClientConfig(own, pki.Is(ca.Certificate(), pki.Host(machine.Pool, other))))),
		grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) {
			return h.Dial(ctx, h.name, "tcp", address)
		}))
	require.NoError(h.T, err)
	defer conn.Close()
	ctx, cancel := context.WithTimeout(h.T.Context(), harness.Patience)
	defer cancel()
	_, err = hostv1.NewHostClient(conn).ReadUsage(ctx, &hostv1.ReadUsageRequest{})
	return err
}

func (h bareHost) certificate() (*tls.Certificate, error) {
	var stored struct{ Key, Certificate string }
	require.NoError(h.T, json.Unmarshal([]byte(h.On(h.name, "cat", "/var/lib/vmpool/identity/credentials.json")), &stored))
	certificate, err := tls.X509KeyPair([]byte(stored.Certificate), []byte(stored.Key))
	return &certificate, err
}

func poolAuthority(e *harness.Env, pool string) *pki.Authority {
	secret, err := e.Kube.CoreV1().Secrets(devcluster.Namespace).Get(e.T.Context(), api.NodeName(pool)+"-keys", metav1.GetOptions{})
	require.NoError(e.T, err)
	authority, err := pki.ParseAuthority(secret.Data["ca.crt"], secret.Data["ca.key"])
	require.NoError(e.T, err)
	return authority
}

// The steps share one bare host, which takes long to install and start.
func TestHelmBareHostAndUninstall(t *testing.T) {
	e := harness.Helm(t)
	const pool = harness.SecondPool
	node := e.Hosts(pool, 1)[0]
	host := newBareHost(e)
	joining, err := e.Joining(t.Context(), pool)
	require.NoError(t, err)

	other, err := e.Joining(t.Context(), harness.DefaultPool)
	require.NoError(t, err)
	wrong := joining
	wrong.Token = other.Token
	assert.ErrorContains(t, harness.Try(host.join(pool, wrong)).Err, "the join token is wrong")
	assert.ErrorContains(t, e.TryKubectl("get", "vmhost", host.name).Err, "NotFound")
	expectKubectl(e.In(devcluster.Namespace), "vmpool-"+pool+"-join", "get", "events", "--field-selector=reason=JoinRefused", "--output=jsonpath={.items[-1:].involvedObject.name}")

	host.start(host.join(pool, joining))
	onBare := harness.OnPool(harness.Pod("on-bare", harness.Idle), pool)
	onBare.Annotations = map[string]string{api.AnnotationHostSelector: "kind=bare"}
	assert.Equal(t, host.name, harness.HostOf(e.Start(onBare)))
	assert.Equal(t, "on-bare", e.Exec("on-bare", "hostname"))

	ca := poolAuthority(e, pool)
	require.NoError(t, host.callAs(ca.Own(pki.Controller(pool)), node, ca))
	assert.Equal(t, codes.PermissionDenied, status.Code(host.callAs(host.certificate, node, ca)), "a host gives no orders")
	stranger := poolAuthority(e, harness.DefaultPool).Own(pki.Controller(harness.DefaultPool))
	assert.Equal(t, codes.Unavailable, status.Code(host.callAs(stranger, node, ca)), "another pool's controller gets no connection")

	uninstallAndReinstall(host, pool)
}
