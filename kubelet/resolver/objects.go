package resolver

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"
)

type objectKind string

const (
	kindConfigMap objectKind = "configmap"
	kindSecret    objectKind = "secret"
)

type objectKey struct {
	kind            objectKind
	namespace, name string
}

var errNotListed = errors.New("the API server has not answered yet")

// objectWatch follows one ConfigMap or Secret. It is the store of a reflector.
type objectWatch struct {
	key      objectKey
	stop     context.CancelFunc
	onChange func()
	// answered is closed once the first list has succeeded or failed.
	answered chan struct{}
	answer   sync.Once
	// users is guarded by the Resolver's mutex.
	users map[types.UID]bool

	mu     sync.Mutex
	object metav1.Object
	// err is nil from the first successful list on.
	err error
}

func (s *podSources) ConfigMap(name string) (*corev1.ConfigMap, error) {
	object, err := s.object(objectKey{kindConfigMap, s.pod.Namespace, name})
	configMap, _ := object.(*corev1.ConfigMap)
	return configMap, err
}

func (s *podSources) Secret(name string) (*corev1.Secret, error) {
	object, err := s.object(objectKey{kindSecret, s.pod.Namespace, name})
	secret, _ := object.(*corev1.Secret)
	return secret, err
}

func (s *podSources) object(key objectKey) (metav1.Object, error) {
	s.used[key] = true
	w := s.resolver.use(s.pod.UID, s.state, key)
	if w == nil {
		return nil, errors.New("the pod is gone")
	}
	select {
	case <-w.answered:
	case <-s.ctx.Done():
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	switch {
	case w.err != nil:
		// Not wrapped: a failed list must never pass for an optional object that is absent.
		return nil, fmt.Errorf("cannot read %s %q: %s", key.kind, key.name, w.err.Error())
	case w.object == nil:
		return nil, apierrors.NewNotFound(corev1.Resource(string(key.kind)), key.name)
	}
	return w.object, nil
}

// use returns the object's watch with the pod among its users, or nil if the pod was forgotten.
func (r *Resolver) use(uid types.UID, state *podState, key objectKey) *objectWatch {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.pods[uid] != state {
		return nil
	}
	w := r.objects[key]
	if w == nil {
		w = r.watchObject(key)
		r.objects[key] = w
	}
	w.users[uid], state.objects[key] = true, true
	return w
}

func (r *Resolver) releaseUnused(uid types.UID, state *podState, used map[objectKey]bool) {
	for key := range state.objects {
		if used[key] {
			continue
		}
		delete(state.objects, key)
		w := r.objects[key]
		if delete(w.users, uid); len(w.users) == 0 {
			w.stop()
			delete(r.objects, key)
		}
	}
}

func (r *Resolver) watchObject(key objectKey) *objectWatch {
	ctx, stop := context.WithCancel(r.ctx)
	w := &objectWatch{key: key, stop: stop, answered: make(chan struct{}), users: map[types.UID]bool{}, err: errNotListed}
	w.onChange = func() {
		r.mu.Lock()
		users := slices.Collect(maps.Keys(w.users))
		r.mu.Unlock()
		for _, uid := range users {
			r.config.OnChange(uid)
		}
	}
	core := r.config.Client.CoreV1()
	var reflector *cache.Reflector
	if key.kind == kindSecret {
		reflector = cache.NewReflector(listOne(core.Secrets(key.namespace), w), &corev1.Secret{}, w, 0)
	} else {
		reflector = cache.NewReflector(listOne(core.ConfigMaps(key.namespace), w), &corev1.ConfigMap{}, w, 0)
	}
	go reflector.RunWithContext(ctx)
	return w
}

type listWatchClient[L runtime.Object] interface {
	List(context.Context, metav1.ListOptions) (L, error)
	Watch(context.Context, metav1.ListOptions) (watch.Interface, error)
}

// plainList makes a reflector begin with a list, whose failure can be shown to the pod's owner.
type plainList struct{ *cache.ListWatch }

func (plainList) IsWatchListSemanticsUnSupported() bool { return true }

func listOne[L runtime.Object](client listWatchClient[L], w *objectWatch) cache.ListerWatcher {
	selector := fields.OneTermEqualSelector(metav1.ObjectNameField, w.key.name).String()
	return plainList{&cache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, _ metav1.ListOptions) (runtime.Object, error) {
			// A consistent read, so that a pod sees an object that was written just before it.
			list, err := client.List(ctx, metav1.ListOptions{FieldSelector: selector})
			if err != nil {
				w.listFailed(err)
			}
			return list, err
		},
		WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
			options.FieldSelector = selector
			return client.Watch(ctx, options)
		},
	}}
}

func (w *objectWatch) listFailed(err error) {
	w.mu.Lock()
	if w.err != nil {
		w.err = err
	}
	w.mu.Unlock()
	w.answer.Do(func() { close(w.answered) })
}

func (w *objectWatch) set(object metav1.Object) {
	w.mu.Lock()
	w.object, w.err = object, nil
	w.mu.Unlock()
	w.answer.Do(func() { close(w.answered) })
	w.onChange()
}

// named returns the item if it is the watched object.
func (w *objectWatch) named(item any) metav1.Object {
	object, ok := item.(metav1.Object)
	if !ok || object.GetName() != w.key.name {
		return nil
	}
	object.SetManagedFields(nil)
	return object
}

func (w *objectWatch) Add(item any) error { return w.Update(item) }

func (w *objectWatch) Update(item any) error {
	if object := w.named(item); object != nil {
		w.set(object)
	}
	return nil
}

func (w *objectWatch) Delete(item any) error {
	if w.named(item) != nil {
		w.set(nil)
	}
	return nil
}

func (w *objectWatch) Replace(items []any, _ string) error {
	var found metav1.Object
	for _, item := range items {
		if object := w.named(item); object != nil {
			found = object
		}
	}
	w.set(found)
	return nil
}

func (w *objectWatch) Resync() error { return nil }
