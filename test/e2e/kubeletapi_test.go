//go:build e2e

package e2e

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	certutil "k8s.io/client-go/util/cert"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/internal/devcluster"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

// askKubelet calls a replica directly and verifies it against the cluster's CA, as the API server does.
func askKubelet(e *harness.Env, replica netip.Addr, path, token string) (int, error) {
	roots, err := certutil.NewPool(e.Dir.CAFile())
	require.NoError(e.T, err)
	transport := &http.Transport{
		TLSClientConfig:   &tls.Config{RootCAs: roots},
		DisableKeepAlives: true,
		DialContext: func(ctx context.Context, network, address string) (net.Conn, error) {
			return e.Dial(ctx, devcluster.ControlPlane, network, address)
		},
	}
	request, err := http.NewRequestWithContext(e.T.Context(), http.MethodGet, fmt.Sprintf("https://%s:10250%s", replica, path), nil)
	require.NoError(e.T, err)
	if token != "" {
		request.Header.Set("Authorization", "Bearer "+token)
	}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return 0, err
	}
	return response.StatusCode, response.Body.Close()
}

func TestKubeletAPIAuthenticatesAndAuthorizes(t *testing.T) {
	t.Parallel()
	e := harness.Plain(t)
	e.Kubectl("create", "serviceaccount", "reader")
	e.Kubectl("create", "clusterrole", e.Namespace, "--verb=get", "--resource=nodes/proxy", "--resource-name="+api.NodeName(harness.DefaultPool))
	e.Kubectl("create", "clusterrolebinding", e.Namespace, "--clusterrole="+e.Namespace, "--serviceaccount="+e.Namespace+":reader")
	defer e.Kubectl("delete", "clusterrole,clusterrolebinding", e.Namespace)
	nobody, reader := e.Kubectl("create", "token", "default"), e.Kubectl("create", "token", "reader")
	leader, err := e.Leader(t.Context(), harness.DefaultPool)
	require.NoError(t, err)

	const exec = "/exec/any/pod/main?command=true&output=1"
	for i, call := range []struct {
		path, token string
		want        int
	}{
		{"/pods", "", http.StatusUnauthorized},
		{exec, "", http.StatusUnauthorized},
		{"/pods", "not-a-token", http.StatusUnauthorized},
		{"/pods", nobody, http.StatusForbidden},
		{"/containerLogs/any/pod/main", nobody, http.StatusForbidden},
		{"/pods", reader, http.StatusOK},
		{"/stats/summary", reader, http.StatusForbidden},
		{exec, reader, http.StatusForbidden},
	} {
		code, err := askKubelet(e, leader.Address, call.path, call.token)
		require.NoError(t, err)
		assert.Equal(t, call.want, code, "call %d, to %s", i, call.path)
	}
}

func TestLogsExecAndTokensFollowTheLeader(t *testing.T) {
	e := harness.Plain(t)
	pod := e.Start(harness.Pod("steady", "echo hello; "+harness.Idle))
	oldToken := reviewPodToken(e, pod)
	oldLeader, err := e.Leader(t.Context(), harness.DefaultPool)
	require.NoError(t, err)

	_, err = e.StopLeader(t.Context(), harness.DefaultPool, syscall.SIGTERM)
	require.NoError(t, err)
	leader, err := e.Leader(t.Context(), harness.DefaultPool)
	require.NoError(t, err)
	require.NotEqual(t, oldLeader.Address, leader.Address)
	e.Eventually("the Node to have the new leader's address", func() error {
		if addresses := e.PoolNode(harness.DefaultPool).Status.Addresses; len(addresses) != 1 || addresses[0].Address != leader.Address.String() {
			return fmt.Errorf("it has %v", addresses)
		}
		return nil
	})
	e.WaitLog("steady", "hello")
	e.Eventually("the new leader's token to reach the pod", func() error {
		if reviewPodToken(e, pod) == oldToken {
			return errors.New("the pod has the old one")
		}
		return nil
	})
	assert.Equal(t, pod.Status, e.GetPod("steady").Status, "a failover changes no status")

	e.Eventually("the restarted replica to have a certificate for its address", func() error {
		_, err := askKubelet(e, oldLeader.Address, "/healthz", "")
		return err
	})
}

func TestADeletedNodeComesBackAndKeepsItsPods(t *testing.T) {
	e := harness.Plain(t)
	pod := e.Start(harness.Pod("resident", harness.Idle))
	before := e.PoolNode(harness.DefaultPool)
	e.Kubectl("delete", "node", before.Name)
	e.Eventually("a new Node with a lease of its own", func() error {
		node, err := e.Kube.CoreV1().Nodes().Get(t.Context(), before.Name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		lease, err := e.Kube.CoordinationV1().Leases(corev1.NamespaceNodeLease).Get(t.Context(), before.Name, metav1.GetOptions{})
		if err == nil && (node.UID == before.UID || len(lease.OwnerReferences) == 0 || lease.OwnerReferences[0].UID != node.UID) {
			return fmt.Errorf("the Node is %s, and the lease belongs to %v", node.UID, lease.OwnerReferences)
		}
		return err
	})
	after := e.PoolNode(harness.DefaultPool)
	assert.Equal(t, harness.DefaultPool, after.Labels[api.LabelPool])
	assert.Equal(t, before.Status.Capacity, after.Status.Capacity)
	assert.Subset(t, after.Spec.Taints, before.Spec.Taints)
	assert.Equal(t, "alive", e.WaitExec("resident", "echo alive"))
	assert.Equal(t, pod.UID, e.WaitReady("resident").UID)
	e.Start(harness.Pod("newcomer", harness.Idle))
}
