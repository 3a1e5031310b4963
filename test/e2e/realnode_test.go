//go:build e2e

package e2e

import (
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/vmpool/vmpool/internal/devcluster"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

func TestRealNodeHasServicesAndDNS(t *testing.T) {
	t.Parallel()
	e := harness.Plain(t)
	server := harness.OnRealNode(harness.Pod("server", "echo started; echo hello > /tmp/index.html; httpd -p 8080 -h /tmp; "+harness.Idle))
	server.Labels = map[string]string{"app": "server"}
	e.Create(server, harness.OnRealNode(harness.Pod("client", harness.Idle)))
	e.WaitReady("server")
	e.WaitReady("client")
	e.Kubectl("expose", "pod", "server", "--name=web", "--port=80", "--target-port=8080")

	e.WaitLog("server", "started")
	assert.Equal(t, "hello", e.WaitExec("client", "timeout 10 wget -q -O - http://web"))
	assert.Equal(t, "hello", e.WaitExec("server", "timeout 10 wget -q -O - http://web"), "a pod reaches itself through its Service")
}

func TestMasqueradingCanBeTurnedOff(t *testing.T) {
	e := harness.Plain(t)
	pod := e.Start(harness.OnRealNode(harness.Pod("client", harness.Idle)))
	node, err := e.Machine(t.Context(), devcluster.RealNode)
	require.NoError(t, err)
	server := serveSourceAddress(e, devcluster.ControlPlane)

	assert.Equal(t, node.Address.String(), e.Exec("client", "wget -q -O - "+server))
	e.Devcluster("masquerade", "off")
	defer e.Devcluster("masquerade", "on")
	assert.Equal(t, pod.Status.PodIP, e.Exec("client", "wget -q -O - "+server))
}

// serveSourceAddress starts an HTTP server on a machine that tells each client its address, and returns its URL.
func serveSourceAddress(e *harness.Env, name string) string {
	machine, err := e.Machine(e.T.Context(), name)
	require.NoError(e.T, err)
	server := &httptest.Server{Config: &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		fmt.Fprint(w, netip.MustParseAddrPort(request.RemoteAddr).Addr())
	})}}
	require.NoError(e.T, e.InNetwork(e.T.Context(), name, func() (err error) {
		server.Listener, err = net.Listen("tcp", machine.Address.String()+":0")
		return err
	}))
	server.Start()
	e.T.Cleanup(server.Close)
	return server.URL
}
