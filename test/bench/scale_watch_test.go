//go:build e2e

package bench

import (
	"fmt"
	"maps"
	"sync"
	"time"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	coreinformers "k8s.io/client-go/informers/core/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

// A podWatch notes when each pod of the test's namespace was first seen placed, and Ready.
type podWatch struct {
	*harness.Env
	client kubernetes.Interface

	mu                sync.Mutex
	versions          map[string]string
	placedAt, readyAt map[string]time.Time
	lastReadyAt       time.Time
}

// protobufClient costs the API server what a kubelet's or a controller's would.
func protobufClient(e *harness.Env) kubernetes.Interface {
	config := rest.CopyConfig(e.REST)
	config.ContentType = runtime.ContentTypeProtobuf
	client, err := kubernetes.NewForConfig(config)
	require.NoError(e.T, err)
	return client
}

func watchPods(e *harness.Env) *podWatch {
	w := &podWatch{Env: e, client: protobufClient(e), versions: map[string]string{}, placedAt: map[string]time.Time{}, readyAt: map[string]time.Time{}}
	informer := coreinformers.NewPodInformer(w.client, e.Namespace, 0, nil)
	require.NoError(e.T, informer.SetTransform(func(object any) (any, error) {
		pod := object.(*corev1.Pod)
		return &corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{Namespace: pod.Namespace, Name: pod.Name, ResourceVersion: pod.ResourceVersion},
			Status:     corev1.PodStatus{Conditions: pod.Status.Conditions},
		}, nil
	}))
	_, err := informer.AddEventHandler(cache.ResourceEventHandlerFuncs{AddFunc: w.note, UpdateFunc: func(_, object any) { w.note(object) }})
	require.NoError(e.T, err)
	go informer.RunWithContext(e.T.Context())
	return w
}

func (w *podWatch) note(object any) {
	pod, now := object.(*corev1.Pod), time.Now()
	w.mu.Lock()
	defer w.mu.Unlock()
	w.versions[pod.Name] = pod.ResourceVersion
	if w.placedAt[pod.Name].IsZero() && has(api.ConditionPlaced, corev1.ConditionTrue)(pod) {
		w.placedAt[pod.Name] = now
	}
	if w.readyAt[pod.Name].IsZero() && has(corev1.PodReady, corev1.ConditionTrue)(pod) {
		w.readyAt[pod.Name], w.lastReadyAt = now, now
	}
}

func (w *podWatch) readyCount() int {
	w.mu.Lock()
	defer w.mu.Unlock()
	return len(w.readyAt)
}

// awaitReady returns when the last of so many pods became Ready.
func (w *podWatch) awaitReady(count int) time.Time {
	w.Eventually("the pods to be Ready", func() error {
		if ready := w.readyCount(); ready < count {
			return fmt.Errorf("%d of %d are", ready, count)
		}
		return nil
	})
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.lastReadyAt
}

func (w *podWatch) timePlaced(name string) time.Time {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.placedAt[name]
}

func (w *podWatch) resourceVersions() map[string]string {
	w.mu.Lock()
	defer w.mu.Unlock()
	return maps.Clone(w.versions)
}
