package autoscale

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"

	"github.com/vmpool/vmpool/api/v1alpha1"
)

const (
	// annotationDeleteMachine, with any value, makes a Machine the first that Cluster API removes.
	annotationDeleteMachine = clusterAPIGroup + "/delete-machine"
	ourMark                 = "vmpool"
)

// A group is the target at one moment.
type group struct {
	replicas int
	// version is that of the scale, on which a change of it depends.
	version  string
	machines []machine
}

// A machine is one that the target has, or is meant to have.
type machine struct {
	name string
	// host is empty until it has joined.
	host string
	// created is no later than the machine was asked for.
	created time.Time
	// marked is set on one that the target would remove first, and deleting on one that it is removing.
	marked, markedByUs, deleting bool
}

// Scalable reads and changes a target.
type Scalable interface {
	read(ctx context.Context, hosts []*v1alpha1.VMHost) (group, error)
	// resize fails if the target has changed since it was read.
	resize(ctx context.Context, read group, replicas int) error
	mark(ctx context.Context, machine string, marked bool) error
}

type scalable struct {
	Settings
	client dynamic.Interface
	// versionOf returns an API group's preferred version.
	versionOf func(ctx context.Context, group string) (string, error)
}

// NewScalable returns the target of the settings. Discovery is any client of the API server.
func NewScalable(settings Settings, client dynamic.Interface, discovery rest.Interface) Scalable {
	// Asked each time, so that the target's CRD may be installed or upgraded while the controller runs.
	return &scalable{settings, client, func(ctx context.Context, name string) (string, error) {
		var found metav1.APIGroup
		content, err := discovery.Get().AbsPath("/apis", name).SetHeader("Accept", "application/json").DoRaw(ctx)
		if err == nil {
			err = json.Unmarshal(content, &found)
		}
		if err != nil {
			return "", fmt.Errorf("look up the API group %s: %w", name, err)
		}
		return found.PreferredVersion.Version, nil
	}}
}

func (s *scalable) resource(ctx context.Context, resource schema.GroupResource) (dynamic.ResourceInterface, error) {
	version, err := s.versionOf(ctx, resource.Group)
	if err != nil {
		return nil, err
	}
	return s.client.Resource(resource.WithVersion(version)).Namespace(s.Target.Namespace), nil
}

func (s *scalable) machines(ctx context.Context) (dynamic.ResourceInterface, error) {
	return s.resource(ctx, schema.GroupResource{Group: clusterAPIGroup, Resource: "machines"})
}

func (s *scalable) read(ctx context.Context, hosts []*v1alpha1.VMHost) (group, error) {
	objects, err := s.resource(ctx, s.Target.Resource)
	if err != nil {
		return group{}, err
	}
	scale, err := objects.Get(ctx, s.Target.Name, metav1.GetOptions{}, "scale")
	if err != nil {
		return group{}, err
	}
	// Zero replicas are left out.
	replicas, _, err := unstructured.NestedInt64(scale.Object, "spec", "replicas")
	if err != nil {
		return group{}, err
	}
	g := group{replicas: int(replicas), version: scale.GetResourceVersion()}
	switch s.removal() {
	case ByMachine:
		selector, _, _ := unstructured.NestedString(scale.Object, "status", "selector")
		g.machines, err = s.listMachines(ctx, selector, hosts)
	case ByOrdinal:
		var object *unstructured.Unstructured
		if object, err = objects.Get(ctx, s.Target.Name, metav1.GetOptions{}); err == nil {
			start, _, _ := unstructured.NestedInt64(object.Object, "spec", "ordinals", "start")
			g.machines = ordinalMachines(s.Target.Name, int(start), g.replicas, object.GetCreationTimestamp().Time, hosts)
		}
	default:
		g.machines = selectedMachines(s.Members, g.replicas, hosts)
	}
	return g, err
}

// machineObject is what is read of a Machine. It is the same in v1beta1 and v1beta2.
type machineObject struct {
	Metadata metav1.ObjectMeta `json:"metadata"`
	Status   struct {
		NodeRef struct {
			Name string `json:"name"`
		} `json:"nodeRef"`
		Addresses []struct {
			Address string `json:"address"`
		} `json:"addresses"`
	} `json:"status"`
}

func (s *scalable) listMachines(ctx context.Context, selector string, hosts []*v1alpha1.VMHost) ([]machine, error) {
	if selector == "" {
		return nil, errors.New("its scale has no status.selector, so its Machines cannot be told from others")
	}
	objects, err := s.machines(ctx)
	if err != nil {
		return nil, err
	}
	list, err := objects.List(ctx, metav1.ListOptions{LabelSelector: selector})
	if err != nil {
		return nil, err
	}
	parsed := make([]machineObject, len(list.Items))
	for i, item := range list.Items {
		if err := runtime.DefaultUnstructuredConverter.FromUnstructured(item.Object, &parsed[i]); err != nil {
			return nil, fmt.Errorf("read Machine %s: %w", item.GetName(), err)
		}
	}
	return matchMachines(parsed, hosts), nil
}

// matchMachines finds each Machine's host by its node, else its name, else an address. An address
// counts only if one host alone has it, since a dead host's may have been given out again.
func matchMachines(objects []machineObject, hosts []*v1alpha1.VMHost) []machine {
	named, addressed := map[string]bool{}, map[string][]string{}
	for _, host := range hosts {
		named[host.Name] = true
		addressed[host.Spec.Enrolment.Address] = append(addressed[host.Spec.Enrolment.Address], host.Name)
	}
	var machines []machine
	for _, object := range objects {
		mark, marked := object.Metadata.Annotations[annotationDeleteMachine]
		m := machine{
			name: object.Metadata.Name, created: object.Metadata.CreationTimestamp.Time,
			marked: marked, markedByUs: mark == ourMark, deleting: object.Metadata.DeletionTimestamp != nil,
		}
		names := []string{object.Status.NodeRef.Name, m.name}
		for _, entry := range object.Status.Addresses {
			if names = append(names, entry.Address); len(addressed[entry.Address]) == 1 {
				names = append(names, addressed[entry.Address]...)
			}
		}
		if i := slices.IndexFunc(names, func(name string) bool { return named[name] }); i >= 0 {
			m.host = names[i]
			delete(named, m.host)
		}
		machines = append(machines, m)
	}
	return machines
}

// ordinalMachines lists NAME-0, NAME-1 and so on. A host's name may go on with a domain.
func ordinalMachines(name string, start, replicas int, created time.Time, hosts []*v1alpha1.VMHost) []machine {
	byLabel := map[string]string{}
	for _, host := range hosts {
		label, _, _ := strings.Cut(host.Name, ".")
		byLabel[label] = host.Name
	}
	machines := make([]machine, replicas)
	for i := range machines {
		own := name + "-" + strconv.Itoa(start+i)
		machines[i] = machine{name: own, host: byLabel[own], created: created}
	}
	return machines
}

// selectedMachines stands in for a target that lists none: one for each selected host, and one for each replica beyond.
func selectedMachines(selector labels.Selector, replicas int, hosts []*v1alpha1.VMHost) []machine {
	var machines []machine
	for _, host := range hosts {
		if (selector == nil || selector.Matches(labels.Set(host.Status.Labels))) && !leavingOf(host).past(replicas) {
			machines = append(machines, machine{name: host.Name, host: host.Name})
		}
	}
	for len(machines) < replicas {
		machines = append(machines, machine{name: fmt.Sprintf("number %d", len(machines)+1)})
	}
	return machines
}

func (s *scalable) resize(ctx context.Context, read group, replicas int) error {
	objects, err := s.resource(ctx, s.Target.Resource)
	if err != nil {
		return err
	}
	patch := fmt.Appendf(nil, `{"metadata":{"resourceVersion":%q},"spec":{"replicas":%d}}`, read.version, replicas)
	_, err = objects.Patch(ctx, s.Target.Name, types.MergePatchType, patch, metav1.PatchOptions{}, "scale")
	return err
}

func (s *scalable) mark(ctx context.Context, name string, marked bool) error {
	if s.removal() != ByMachine {
		return nil
	}
	objects, err := s.machines(ctx)
	if err != nil {
		return err
	}
	value := "null"
	if marked {
		value = strconv.Quote(ourMark)
	}
	patch := fmt.Appendf(nil, `{"metadata":{"annotations":{%q:%s}}}`, annotationDeleteMachine, value)
	_, err = objects.Patch(ctx, name, types.MergePatchType, patch, metav1.PatchOptions{})
	return err
}
