package resolver

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	coreinformers "k8s.io/client-go/informers/core/v1"
	corelisters "k8s.io/client-go/listers/core/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"

	"github.com/vmpool/vmpool/kubelet/translate"
)

const (
	apiServiceName = "kubernetes"
	// linksDelay gathers a burst of new Services into one update of their namespace's pods. Only
	// a container's next start reads the links.
	linksDelay = 5 * time.Second
)

type serviceWatch struct {
	lister corelisters.ServiceLister
	synced chan struct{}
}

// watchServices calls changed with a namespace whose links differ, or with "" if all pods' do.
func watchServices(ctx context.Context, config Config, changed func(namespace string)) *serviceWatch {
	informer := coreinformers.NewServiceInformer(config.Client, metav1.NamespaceAll, 0,
		cache.Indexers{cache.NamespaceIndex: cache.MetaNamespaceIndexFunc})
	w := &serviceWatch{lister: corelisters.NewServiceLister(informer.GetIndexer()), synced: make(chan struct{})}

	queue := workqueue.NewTypedDelayingQueueWithConfig(workqueue.TypedDelayingQueueConfig[string]{})
	context.AfterFunc(ctx, queue.ShutDown)
	note := func(item any) {
		name, err := cache.DeletionHandlingObjectToName(item)
		if err != nil {
			return
		}
		if name.Namespace == metav1.NamespaceDefault && name.Name == apiServiceName {
			name.Namespace = metav1.NamespaceAll
		}
		queue.AddAfter(name.Namespace, linksDelay)
	}
	_, err := informer.AddEventHandler(cache.ResourceEventHandlerDetailedFuncs{
		AddFunc: func(item any, initial bool) {
			if !initial {
				note(item)
			}
		},
		UpdateFunc: func(before, after any) {
			if !maps.Equal(translate.ServiceLinks(before.(*corev1.Service)), translate.ServiceLinks(after.(*corev1.Service))) {
				note(after)
			}
		},
		DeleteFunc: note,
	})
	if err = errors.Join(err, informer.SetTransform(keepLinkFields)); err != nil {
		config.Logger.Error("Cannot follow Services", "error", err)
	}

	go informer.RunWithContext(ctx)
	go func() {
		if !cache.WaitForCacheSync(ctx.Done(), informer.HasSynced) {
			return
		}
		close(w.synced)
		for {
			namespace, stopped := queue.Get()
			if stopped {
				return
			}
			changed(namespace)
			queue.Done(namespace)
		}
	}()
	return w
}

func keepLinkFields(item any) (any, error) {
	service, ok := item.(*corev1.Service)
	if !ok {
		return item, nil
	}
	return &corev1.Service{
		ObjectMeta: metav1.ObjectMeta{Namespace: service.Namespace, Name: service.Name, ResourceVersion: service.ResourceVersion},
		Spec:       corev1.ServiceSpec{ClusterIP: service.Spec.ClusterIP, Ports: service.Spec.Ports},
	}, nil
}

func (r *Resolver) servicesChanged(namespace string) {
	var affected []types.UID
	r.mu.Lock()
	for uid, state := range r.pods {
		if namespace == metav1.NamespaceAll || state.links && state.namespace == namespace {
			affected = append(affected, uid)
		}
	}
	r.mu.Unlock()
	for _, uid := range affected {
		r.config.OnChange(uid)
	}
}

func (s *podSources) Services(links bool) ([]*corev1.Service, error) {
	r := s.resolver
	r.mu.Lock()
	s.state.links = links
	r.mu.Unlock()

	select {
	case <-r.services.synced:
	case <-s.ctx.Done():
	}
	// Checked apart, since a select picks at random when the list is there and time is up too.
	select {
	case <-r.services.synced:
	default:
		s.revisitAt(time.Now().Add(time.Second))
		return nil, errors.New("cannot read Services: " + errNotListed.Error())
	}

	var services []*corev1.Service
	if links {
		var err error
		if services, err = r.services.lister.Services(s.pod.Namespace).List(labels.Everything()); err != nil {
			return nil, err
		}
		slices.SortFunc(services, func(a, b *corev1.Service) int { return cmp.Compare(a.Name, b.Name) })
	}
	if apiService, err := r.services.lister.Services(metav1.NamespaceDefault).Get(apiServiceName); err == nil {
		services = slices.Insert(services, 0, apiService)
	}
	return services, nil
}
