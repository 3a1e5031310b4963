package resolver

import (
	"errors"
	"fmt"
	"log/slog"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"
	"sigs.k8s.io/yaml"

	"github.com/vmpool/vmpool/kubelet/translate"
)

// The default handlers keep a real time, which the simulated clock would take for the far future.
func init() { utilruntime.ErrorHandlers = nil }

// fixture runs on synctest's simulated clock.
type fixture struct {
	*Resolver
	t       *testing.T
	client  *fake.Clientset
	changes chan types.UID
	watches chan *watch.RaceFreeFakeWatcher
	apiDown atomic.Bool
	// requests holds those for tokens that succeeded.
	requests []authenticationv1.TokenRequestSpec
}

func run(t *testing.T, test func(*testing.T, *fixture)) {
	synctest.Test(t, func(t *testing.T) {
		f := &fixture{t: t, client: fake.NewSimpleClientset(), changes: make(chan types.UID, 100), watches: make(chan *watch.RaceFreeFakeWatcher, 100)}
		f.client.PrependReactor("create", "serviceaccounts", func(action clienttesting.Action) (bool, runtime.Object, error) {
			request := action.(clienttesting.CreateAction).GetObject().(*authenticationv1.TokenRequest)
			f.requests = append(f.requests, request.Spec)
			request.Status.Token = fmt.Sprint("token-", len(f.requests))
			return true, request, nil
		})
		f.client.PrependReactor("*", "*", func(clienttesting.Action) (bool, runtime.Object, error) {
			return f.apiDown.Load(), nil, errors.New("the API server is down")
		})
		f.client.PrependWatchReactor("secrets", func(action clienttesting.Action) (bool, watch.Interface, error) {
			w, err := f.client.Tracker().Watch(action.GetResource(), action.GetNamespace())
			f.watches <- w.(*watch.RaceFreeFakeWatcher)
			return true, w, err
		})
		f.Resolver = Start(t.Context(), Config{
			Client: f.client, OnChange: func(uid types.UID) { f.changes <- uid }, Logger: slog.New(slog.DiscardHandler),
		})
		synctest.Wait()
		test(t, f)
	})
}

func (f *fixture) pod(uid types.UID, volume string) *corev1.Pod {
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "web", UID: uid}}
	require.NoError(f.t, yaml.UnmarshalStrict([]byte(`{dnsPolicy: Default, containers: [{volumeMounts: [{name: v}]}], volumes: [{name: v, `+volume+`}]}`), &pod.Spec))
	return pod
}

func (f *fixture) resolve(pod *corev1.Pod) translate.Result {
	result := f.Resolve(f.t.Context(), pod, translate.Placement{})
	f.changed()
	return result
}

// changed returns the pods that were reported since the last call.
func (f *fixture) changed() (uids []types.UID) {
	synctest.Wait()
	for len(f.changes) > 0 {
		uids = append(uids, <-f.changes)
	}
	return uids
}

func (f *fixture) putSecret(name, value string) {
	secret := &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: name}, Data: map[string][]byte{"key": []byte(value)}}
	if f.client.Tracker().Add(secret) != nil {
		require.NoError(f.t, f.client.Tracker().Update(corev1.SchemeGroupVersion.WithResource("secrets"), secret, "shop"))
	}
}

func content(result translate.Result) string {
	if result.Held {
		return "held"
	}
	return string(result.Pod.Volumes[0].GetFiles().Files[0].Content)
}

func TestAPodFollowsItsSecret(t *testing.T) {
	run(t, func(t *testing.T, f *fixture) {
		pod := f.pod("a", `secret: {secretName: keys}`)
		result := f.resolve(pod)
		require.True(t, result.Held)
		assert.Contains(t, result.Warnings[0].Message, `secret "keys" not found`)
		assert.Empty(t, f.resolve(pod).Warnings, "said a moment ago")
		assert.EqualValues(t, "a", <-f.changes, "a held pod is visited again")
		assert.Len(t, f.resolve(pod).Warnings, 1)

		for _, value := range []string{"one", "two"} {
			f.putSecret("keys", value)
			assert.Equal(t, []types.UID{"a"}, f.changed())
			assert.Equal(t, value, content(f.resolve(pod)))
		}
		f.putSecret("other", "x")
		assert.Empty(t, f.changed())

		require.NoError(t, f.client.CoreV1().Secrets("shop").Delete(t.Context(), "keys", metav1.DeleteOptions{}))
		assert.Equal(t, []types.UID{"a"}, f.changed())
		assert.True(t, f.resolve(pod).Pod.Volumes[0].GetFiles().KeepCurrent)
	})
}

func TestOnlyUsedObjectsAreWatchedAndOnlyOnce(t *testing.T) {
	run(t, func(t *testing.T, f *fixture) {
		f.putSecret("keys", "one")
		f.resolve(f.pod("a", `secret: {secretName: keys}`))
		f.resolve(f.pod("b", `secret: {secretName: keys}`))
		var asked []string
		for _, action := range f.client.Actions() {
			switch action := action.(type) {
			case clienttesting.ListAction:
				asked = append(asked, fmt.Sprintf("list %s %s %s", action.GetResource().Resource, action.GetNamespace(), action.GetListRestrictions().Fields))
			case clienttesting.WatchAction:
				asked = append(asked, fmt.Sprintf("watch %s %s %s", action.GetResource().Resource, action.GetNamespace(), action.GetWatchRestrictions().Fields))
			}
		}
		assert.Equal(t, []string{"list services  ", "watch services  ", "list secrets shop metadata.name=keys", "watch secrets shop metadata.name=keys"}, asked)

		w := <-f.watches
		f.Forget("a")
		f.putSecret("keys", "two")
		assert.Equal(t, []types.UID{"b"}, f.changed())
		assert.False(t, w.IsStopped())
		f.Forget("b")
		synctest.Wait()
		assert.True(t, w.IsStopped())
	})
}

func TestAnUnreadableSourceIsNotAnAbsentOne(t *testing.T) {
	run(t, func(t *testing.T, f *fixture) {
		f.putSecret("keys", "one")
		f.apiDown.Store(true)
		pod := f.pod("a", `secret: {secretName: keys, optional: true}`)
		result := f.resolve(pod)
		require.True(t, result.Held)
		assert.Contains(t, result.Warnings[0].Message, "the API server is down")

		f.apiDown.Store(false)
		<-f.changes
		assert.Equal(t, "one", content(f.resolve(pod)))
	})
}

func TestTokensAreBoundRenewedAndKeptThroughAnOutage(t *testing.T) {
	run(t, func(t *testing.T, f *fixture) {
		pod := f.pod("a", `projected: {sources: [{serviceAccountToken: {path: t, audience: vault, expirationSeconds: 1000}}]}`)
		issued := time.Now()
		assert.Equal(t, "token-1", content(f.resolve(pod)))
		assert.Equal(t, "token-1", content(f.resolve(pod)))
		assert.Equal(t, []authenticationv1.TokenRequestSpec{{
			Audiences: []string{"vault"}, ExpirationSeconds: new(int64(1000)),
			BoundObjectRef: &authenticationv1.BoundObjectReference{APIVersion: "v1", Kind: "Pod", Name: "web", UID: "a"},
		}}, f.requests)

		<-f.changes
		assert.InDelta(t, 800, time.Since(issued).Seconds(), maxTokenJitter.Seconds())
		assert.Equal(t, "token-2", content(f.resolve(pod)))

		issued = time.Now()
		f.apiDown.Store(true)
		for <-f.changes; time.Since(issued) < 1000*time.Second; <-f.changes {
			require.Equal(t, "token-2", content(f.resolve(pod)))
		}
		assert.Equal(t, "held", content(f.resolve(pod)))
		f.apiDown.Store(false)
		<-f.changes
		assert.Equal(t, "token-3", content(f.resolve(pod)))

		f.Forget("a")
		time.Sleep(maxTokenAge)
		assert.Empty(t, f.changed())
	})
}

func TestANewServiceReachesOnlyPodsThatLinkToIt(t *testing.T) {
	run(t, func(t *testing.T, f *fixture) {
		linked, unlinked, elsewhere := f.pod("linked", "emptyDir: {}"), f.pod("unlinked", "emptyDir: {}"), f.pod("elsewhere", "emptyDir: {}")
		unlinked.Spec.EnableServiceLinks, elsewhere.Namespace = new(false), "other"
		for _, pod := range []*corev1.Pod{linked, unlinked, elsewhere} {
			assert.Empty(t, f.resolve(pod).Pod.Containers[0].Env)
		}
		add := func(namespace, name string) []types.UID {
			require.NoError(t, f.client.Tracker().Add(&corev1.Service{
				ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name},
				Spec:       corev1.ServiceSpec{ClusterIP: "10.96.0.1", Ports: []corev1.ServicePort{{Port: 443}}},
			}))
			time.Sleep(2 * linksDelay)
			return f.changed()
		}
		assert.Equal(t, []types.UID{"linked"}, add("shop", "db"))
		assert.Len(t, add("default", "kubernetes"), 3)
		assert.Equal(t, "DB_PORT", f.resolve(linked).Pod.Containers[0].Env[0].Name)
		assert.Equal(t, "KUBERNETES_PORT", f.resolve(unlinked).Pod.Containers[0].Env[0].Name)
	})
}
