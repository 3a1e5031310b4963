package uninstall

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/status"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"

	"github.com/vmpool/vmpool/api"
	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/pki"
	"github.com/vmpool/vmpool/internal/pool/enrolment"
	"github.com/vmpool/vmpool/internal/pool/vmhosts/vmhoststest"
	"github.com/vmpool/vmpool/internal/pool/vmsnapshots/vmsnapshotstest"
)

const namespace = "vmpool-system"

// fencedHost has pods, and has seen a leader of epoch 41.
type fencedHost struct {
	hostv1.UnimplementedHostServer
	removed sync.Map
}

func (h *fencedHost) Watch(request *hostv1.WatchRequest, stream hostv1.Host_WatchServer) error {
	if request.GetEpoch() < 41 {
		refusal, err := status.New(codes.FailedPrecondition, "stale").WithDetails(&hostv1.Refusal{Reason: hostv1.Refusal_REASON_STALE_EPOCH, HighestEpoch: 41})
		return errors.Join(err, refusal.Err())
	}
	err := errors.Join(
		stream.Send(&hostv1.WatchResponse{Pods: []*hostv1.PodReport{{Uid: "claimed", Generation: 1}}}),
		stream.Send(&hostv1.WatchResponse{Pods: []*hostv1.PodReport{{Uid: "orphan", Generation: 3}}, InventoryComplete: true}))
	<-stream.Context().Done()
	return err
}

func (h *fencedHost) RemovePod(_ context.Context, request *hostv1.RemovePodRequest) (*hostv1.RemovePodResponse, error) {
	h.removed.Store(request.GetUid(), [2]uint64{request.GetOrder().GetEpoch(), request.GetGeneration()})
	return &hostv1.RemovePodResponse{}, nil
}

func serveHost(t *testing.T, kube *fake.Clientset, name string, host *fencedHost) v1alpha1.Enrolment {
	_, err := enrolment.LoadKeys(t.Context(), kube, namespace, "blue")
	require.NoError(t, err)
	secret, err := kube.CoreV1().Secrets(namespace).Get(t.Context(), enrolment.KeysSecret("blue"), metav1.GetOptions{})
	require.NoError(t, err)
	ca, err := pki.ParseAuthority(secret.Data["ca.crt"], secret.Data["ca.key"])
	require.NoError(t, err)
	own := ca.Own(pki.Host("blue", name))
	certificate, err := own()
	require.NoError(t, err)

	server := grpc.NewServer(grpc.Creds(credentials.NewTLS(pki.ServerConfig(own, pki.Is(ca.Certificate(), pki.Controller("blue"))))))
	hostv1.RegisterHostServer(server, host)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	return v1alpha1.Enrolment{KeyFingerprint: pki.Fingerprint(certificate.Leaf), Address: "127.0.0.1", APIPort: int32(listener.Addr().(*net.TCPAddr).Port)}
}

// newCluster has pools blue and green. Its pods succeed as soon as they are created.
func newCluster() *fake.Clientset {
	var objects []runtime.Object
	for _, pool := range []string{"blue", "green"} {
		name := api.NodeName(pool)
		guard := metav1.ObjectMeta{Namespace: namespace, Name: pool + "-guard", Labels: map[string]string{api.LabelGuardOf: pool}}
		objects = append(objects,
			&corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name}},
			&corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: pool + "-node", Labels: map[string]string{api.LabelHostOf: pool, api.LabelHostdOf: pool}}},
			&corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "apps", Name: pool + "-app"}, Spec: corev1.PodSpec{NodeName: name}},
			&corev1.Pod{ObjectMeta: guard},
			&policyv1.PodDisruptionBudget{ObjectMeta: guard},
			&appsv1.DaemonSet{
				ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name + "-hostd"},
				Spec: appsv1.DaemonSetSpec{Template: corev1.PodTemplateSpec{Spec: corev1.PodSpec{
					Containers: []corev1.Container{{Args: []string{"--pool=" + pool}, LivenessProbe: &corev1.Probe{}}},
				}}},
			})
	}
	kube := fake.NewClientset(objects...)
	kube.PrependReactor("create", "pods", func(action clienttesting.Action) (bool, runtime.Object, error) {
		pod := action.(clienttesting.CreateAction).GetObject().(*corev1.Pod)
		pod.Name, pod.Status.Phase = pod.GenerateName+pod.Spec.NodeName, corev1.PodSucceeded
		return false, nil, nil
	})
	// The fake ignores field selectors.
	kube.PrependReactor("list", "pods", func(action clienttesting.Action) (bool, runtime.Object, error) {
		_, all, err := clienttesting.ObjectReaction(kube.Tracker())(action)
		selected := &corev1.PodList{}
		for _, pod := range all.(*corev1.PodList).Items {
			if action.(clienttesting.ListAction).GetListRestrictions().Fields.Matches(fields.Set{"spec.nodeName": pod.Spec.NodeName}) {
				selected.Items = append(selected.Items, pod)
			}
		}
		return true, selected, err
	})
	return kube
}

func vmHost(name, pool string, enrolled v1alpha1.Enrolment) *v1alpha1.VMHost {
	return &v1alpha1.VMHost{
		ObjectMeta: metav1.ObjectMeta{Name: name, Finalizers: []string{"vmpool.io/any"}},
		Spec:       v1alpha1.VMHostSpec{Pool: pool, Enrolment: enrolled},
	}
}

func blue(kube *fake.Clientset, hosts *vmhoststest.Client) Config {
	return Config{Kube: kube, Hosts: hosts, Snapshots: vmsnapshotstest.NewClient(), Pool: "blue", Namespace: namespace, PodGrace: time.Minute, Logger: slog.New(slog.DiscardHandler)}
}

func TestRemovesOnePoolAndNothingElse(t *testing.T) {
	ctx, all := t.Context(), metav1.ListOptions{}
	kube, bare := newCluster(), &fencedHost{}
	hosts := vmhoststest.NewClient(
		vmHost("bare", "blue", serveHost(t, kube, "bare", bare)),
		vmHost("blue-node", "blue", v1alpha1.Enrolment{NodeName: "blue-node"}),
		vmHost("green-node", "green", v1alpha1.Enrolment{NodeName: "green-node"}))
	require.NoError(t, Run(ctx, blue(kube, hosts)))

	for uid, want := range map[string][2]uint64{"claimed": {42, 1}, "orphan": {42, 3}} {
		order, _ := bare.removed.Load(uid)
		assert.Equal(t, want, order, uid)
	}
	var cleaners []corev1.PodSpec
	for _, action := range kube.Actions() {
		if action.Matches("create", "pods") {
			cleaners = append(cleaners, action.(clienttesting.CreateAction).GetObject().(*corev1.Pod).Spec)
		}
	}
	require.Len(t, cleaners, 1)
	assert.Equal(t, "blue-node", cleaners[0].NodeName)
	assert.Equal(t, []corev1.Container{{Args: []string{"--pool=blue", "cleanup"}}}, cleaners[0].Containers)

	nodes, err := kube.CoreV1().Nodes().List(ctx, all)
	require.NoError(t, err)
	nodeLabels := map[string]map[string]string{}
	for _, node := range nodes.Items {
		nodeLabels[node.Name] = node.Labels
	}
	assert.Equal(t, map[string]map[string]string{
		"vmpool-green": nil,
		"blue-node":    {api.LabelHostOf: "blue"},
		"green-node":   {api.LabelHostOf: "green", api.LabelHostdOf: "green"},
	}, nodeLabels)

	pods, err := kube.CoreV1().Pods("").List(ctx, all)
	require.NoError(t, err)
	require.Len(t, pods.Items, 2)
	assert.ElementsMatch(t, []string{"green-app", "green-guard"}, []string{pods.Items[0].Name, pods.Items[1].Name})
	budgets, err := kube.PolicyV1().PodDisruptionBudgets(namespace).List(ctx, all)
	require.NoError(t, err)
	require.Len(t, budgets.Items, 1)
	assert.Equal(t, "green-guard", budgets.Items[0].Name)

	left, err := hosts.List(ctx, all)
	require.NoError(t, err)
	require.Len(t, left.Items, 2)
	assert.Equal(t, "PoolUninstalled", left.Items[0].Status.Summary.State)
	assert.Empty(t, left.Items[0].Finalizers)
	assert.Equal(t, vmHost("green-node", "green", v1alpha1.Enrolment{NodeName: "green-node"}), &left.Items[1])

	assert.NoError(t, Run(ctx, blue(kube, hosts)), "a second run")
}

func TestSnapshotsStayAndNoFinalizerOfThePoolDoes(t *testing.T) {
	kube := newCluster()
	unsaved := metav1.ObjectMeta{Namespace: "apps", Name: "unsaved", Finalizers: []string{api.FinalizerSnapshot, "example.com/other"}}
	require.NoError(t, kube.Tracker().Add(&corev1.Pod{ObjectMeta: unsaved, Spec: corev1.PodSpec{NodeName: "vmpool-blue"}}))
	kube.PrependReactor("delete", "pods", func(action clienttesting.Action) (bool, runtime.Object, error) {
		return action.(clienttesting.DeleteAction).GetName() == unsaved.Name, nil, nil
	})
	snapshotOf := func(pool string) *v1alpha1.VMSnapshot {
		return &v1alpha1.VMSnapshot{
			ObjectMeta: metav1.ObjectMeta{Namespace: "apps", Name: pool, Finalizers: []string{v1alpha1.FinalizerData}},
			Status:     v1alpha1.VMSnapshotStatus{Pool: pool, ID: "s-" + pool},
		}
	}
	config := blue(kube, vmhoststest.NewClient())
	config.PodGrace, config.Snapshots = time.Millisecond, vmsnapshotstest.NewClient(snapshotOf("blue"), snapshotOf("green"))
	assert.ErrorContains(t, Run(t.Context(), config), "pod apps/unsaved is removed, although")

	pod, err := kube.CoreV1().Pods("apps").Get(t.Context(), unsaved.Name, metav1.GetOptions{})
	require.NoError(t, err)
	assert.Equal(t, []string{"example.com/other"}, pod.Finalizers)
	left, err := config.Snapshots.In("apps").List(t.Context(), metav1.ListOptions{})
	require.NoError(t, err)
	require.Len(t, left.Items, 2)
	assert.Empty(t, left.Items[0].Finalizers)
	assert.Equal(t, snapshotOf("blue").Status, left.Items[0].Status)
	assert.Equal(t, snapshotOf("green"), &left.Items[1])
}

func TestAFailedStepIsReportedAndStopsNoOther(t *testing.T) {
	kube := newCluster()
	kube.PrependReactor("patch", "deployments", func(clienttesting.Action) (bool, runtime.Object, error) {
		return true, nil, errors.New("denied by a policy")
	})
	impostor := serveHost(t, kube, "another", &fencedHost{})
	err := Run(t.Context(), blue(kube, vmhoststest.NewClient(vmHost("bare", "blue", impostor))))
	assert.ErrorContains(t, err, "could not stop the controllers: denied by a policy")
	assert.ErrorContains(t, err, "on bare, stop hostd and run `hostd cleanup`")

	events, err := kube.CoreV1().Events(namespace).List(t.Context(), metav1.ListOptions{})
	require.NoError(t, err)
	assert.Len(t, events.Items, 2)
	node, err := kube.CoreV1().Nodes().Get(t.Context(), "blue-node", metav1.GetOptions{})
	require.NoError(t, err)
	assert.NotContains(t, node.Labels, api.LabelHostdOf)
}

func TestDeadNodesDoNotOutlastHelmsPatience(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		kube := newCluster()
		config := blue(kube, vmhoststest.NewClient())
		config.PodGrace = 30 * time.Second
		for _, component := range []string{componentController, componentHostd} {
			labels := (&uninstaller{Config: config}).componentLabels(component)
			require.NoError(t, kube.Tracker().Add(&corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: component, Labels: labels}}))
		}
		// No kubelet answers: a new pod never runs, and a deleted one goes only by force.
		kube.PrependReactor("create", "pods", func(action clienttesting.Action) (bool, runtime.Object, error) {
			pod := action.(clienttesting.CreateAction).GetObject().(*corev1.Pod)
			pod.Name = pod.GenerateName + pod.Spec.NodeName
			return true, pod, kube.Tracker().Create(action.GetResource(), pod, namespace)
		})
		kube.PrependReactor("delete", "pods", func(action clienttesting.Action) (bool, runtime.Object, error) {
			return action.(clienttesting.DeleteAction).GetDeleteOptions().GracePeriodSeconds == nil, nil, nil
		})

		start := time.Now()
		err := Run(t.Context(), config)
		assert.Less(t, time.Since(start), 5*time.Minute)
		assert.ErrorContains(t, err, `on node "blue-node" has not ended`)
		pods, err := kube.CoreV1().Pods("").List(t.Context(), metav1.ListOptions{})
		require.NoError(t, err)
		var left []string
		for _, pod := range pods.Items {
			left = append(left, pod.Name)
		}
		assert.ElementsMatch(t, []string{componentController, componentHostd, "green-app", "green-guard"}, left)
	})
}
