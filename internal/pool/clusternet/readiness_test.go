package clusternet

import (
	"context"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/vmpool/vmpool/internal/pool/vmhosts"
	"github.com/vmpool/vmpool/internal/pool/vmhosts/vmhoststest"
)

func TestPodsThatOnlyKubernetesCallsUnreadyStayInTheirServices(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		slice := parse[discoveryv1.EndpointSlice](t, `{ports: [{port: 80}], metadata: {namespace: shop, name: web, labels: {
			kubernetes.io/service-name: web, endpointslice.kubernetes.io/managed-by: endpointslice-controller.k8s.io}}}`)
		kube := fake.NewClientset(parse[corev1.Service](t, `{metadata: {namespace: shop, name: web}, spec: {clusterIPs: [10.96.0.5], ports: [{port: 80}]}}`))
		pods := map[string]*corev1.Pod{}
		for i, name := range []string{"lapsed", "restored", "failing", "deleted", "replaced", "foreign"} {
			address := fmt.Sprint("10.208.0.", i+1)
			slice.Endpoints = append(slice.Endpoints, *parse[discoveryv1.Endpoint](t, `{addresses: [`+address+`], conditions: {ready: false}, targetRef: {name: `+name+`}}`))
			pods[name] = parse[corev1.Pod](t, `{metadata: {namespace: shop, name: `+name+`}, spec: {nodeName: vmpool-a},
				status: {podIP: `+address+`, conditions: [{type: Ready, status: "False"}]}}`)
		}
		pods["restored"].Status.Conditions[0].Status = corev1.ConditionTrue
		pods["failing"].Status.Conditions[0].Reason = "ContainersNotReady"
		pods["deleted"].DeletionTimestamp = new(metav1.Now())
		pods["replaced"].Status.PodIP = "10.208.0.99"
		pods["foreign"].Spec.NodeName = "vmpool-b"
		require.NoError(t, kube.Tracker().Add(slice))
		for _, pod := range pods {
			require.NoError(t, kube.Tracker().Add(pod))
		}
		hosts := vmhosts.NewInformer(vmhoststest.NewClient(), "a")
		view, err := New(kube, hosts, runPodCache(t, kube), settings)
		require.NoError(t, err)
		ctx, stop := context.WithCancel(t.Context())
		defer stop()
		go hosts.RunWithContext(ctx)
		go func() { _ = view.Run(ctx) }()
		backends := func() []string {
			time.Sleep(time.Second)
			return describe(view.Snapshot().services["shop/web"].GetPorts()[0].GetBackends())
		}
		require.Equal(t, []string{"10.208.0.1:80", "10.208.0.2:80"}, backends())

		// The slice does not change, since the pod was not ready before either.
		pods["lapsed"].Status.Conditions[0].Reason = "HostUnreachable"
		_, err = kube.CoreV1().Pods("shop").UpdateStatus(ctx, pods["lapsed"], metav1.UpdateOptions{})
		require.NoError(t, err)
		require.Equal(t, []string{"10.208.0.2:80"}, backends())

		slice.Labels[discoveryv1.LabelManagedBy] = "someone.example"
		_, err = kube.DiscoveryV1().EndpointSlices("shop").Update(ctx, slice, metav1.UpdateOptions{})
		require.NoError(t, err)
		require.Empty(t, backends())
	})
}
