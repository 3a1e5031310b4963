package gateways

import (
	"context"
	"crypto/tls"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/fake"

	gatewayv1 "github.com/vmpool/vmpool/api/gateway/v1"
	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/internal/pki"
)

func TestGatewaysFollowOnlyTheLeaderAndOnlyWithTheirCertificate(t *testing.T) {
	authority, err := pki.NewAuthority("a")
	require.NoError(t, err)
	node := &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: "node"},
		Status:     corev1.NodeStatus{Addresses: []corev1.NodeAddress{{Type: corev1.NodeInternalIP, Address: "192.0.2.1"}}},
	}
	kube := fake.NewClientset(node)
	server := NewServer(Config{Pool: "a", Namespace: "pools", Kube: kube, Authority: authority,
		Node: func(name string) (*corev1.Node, bool) { return node, name == node.Name }})
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	go func() { _ = server.Serve(t.Context(), listener) }()

	issued := func(now time.Time) *tls.Certificate {
		require.NoError(t, server.renewSecret(t.Context(), now))
		secret, err := kube.CoreV1().Secrets("pools").Get(t.Context(), "vmpool-a-gateway", metav1.GetOptions{})
		require.NoError(t, err)
		pair, err := tls.X509KeyPair(secret.Data["tls.crt"], secret.Data["tls.key"])
		require.NoError(t, err)
		return &pair
	}
	first := issued(time.Now())
	require.Equal(t, first.Certificate, issued(time.Now()).Certificate)
	require.NotEqual(t, first.Certificate, issued(time.Now().Add(certificateLifetime*2/3)).Certificate)

	gateway := func() (*tls.Certificate, error) { return first, nil }
	watch := func(own pki.Source, address string) (*gatewayv1.WatchRoutesResponse, error) {
		config := pki.ClientConfig(own, pki.Is(authority.Certificate(), pki.Controller("a")))
		conn, err := grpc.NewClient(listener.Addr().String(), grpc.WithTransportCredentials(credentials.NewTLS(config)), grpc.WithNoProxy())
		require.NoError(t, err)
		defer conn.Close()
		stream, err := gatewayv1.NewGatewayClient(conn).WatchRoutes(t.Context(), &gatewayv1.WatchRoutesRequest{NodeName: "node", Address: address})
		if err != nil {
			return nil, err
		}
		return stream.Recv()
	}
	_, err = watch(gateway, "192.0.2.1")
	require.ErrorContains(t, err, "not the leader")

	term, resign := context.WithCancel(t.Context())
	server.Lead(term, 3, func() (*hostv1.Routes, <-chan struct{}) {
		return &hostv1.Routes{Peers: []*hostv1.Routes_Peer{{Address: "192.0.2.1"}}}, nil
	})
	update, err := watch(gateway, "192.0.2.1")
	require.NoError(t, err)
	require.EqualValues(t, 3, update.GetEpoch())
	labelled, err := kube.CoreV1().Nodes().Get(t.Context(), "node", metav1.GetOptions{})
	require.NoError(t, err)
	require.Contains(t, labelled.Labels, "gateway.vmpool.io/a")

	_, err = watch(gateway, "192.0.2.2")
	require.ErrorContains(t, err, "is not the first of node node's")
	_, err = watch(authority.Own(pki.Host("a", "host-1")), "192.0.2.1")
	require.Error(t, err)
	resign()
	_, err = watch(gateway, "192.0.2.1")
	require.ErrorContains(t, err, "not the leader")
}
