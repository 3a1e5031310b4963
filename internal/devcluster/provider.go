package devcluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/exec"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"

	"github.com/vmpool/vmpool/internal/devcluster/supervisor"
)

const (
	// providerName is the name under which the supervisor runs the current program again.
	providerName     = "devcluster-provider"
	providerInterval = time.Second
)

// startProvider runs the controller of MachineDeployments. It is a client of the supervisor, so it
// needs a process of its own, which ends with the supervisor's namespace.
func startProvider(dir Dir) {
	serve("machine provider", (&exec.Cmd{Path: "/proc/self/exe", Args: []string{providerName, string(dir)}, Stderr: os.Stderr}).Run)
}

// provide adds and removes hosts as the MachineDeployments ask. It returns only on failure.
func provide(ctx context.Context, dir Dir) error {
	for dir.CheckUp() != nil {
		time.Sleep(providerInterval)
	}
	c, err := Open(dir, io.Discard)
	if err != nil {
		return err
	}
	objects, err := dynamic.NewForConfig(c.REST)
	if err != nil {
		return err
	}
	p := provider{c, objects.Resource(machineDeployments).Namespace(Namespace), objects.Resource(machineObjects).Namespace(Namespace)}
	for ; ; time.Sleep(providerInterval) {
		if err := p.round(ctx); err != nil && !apierrors.IsNotFound(err) {
			slog.Error("cannot provide machines", "error", err)
		}
	}
}

type provider struct {
	*Cluster
	deployments, machines dynamic.ResourceInterface
}

func (p provider) round(ctx context.Context) error {
	deployments, err := p.deployments.List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	for _, deployment := range deployments.Items {
		err = errors.Join(err, p.reconcile(ctx, &deployment))
	}
	return err
}

func (p provider) reconcile(ctx context.Context, deployment *unstructured.Unstructured) error {
	name := deployment.GetName()
	pool, _, _ := unstructured.NestedString(deployment.Object, "spec", "pool")
	replicas, _, _ := unstructured.NestedInt64(deployment.Object, "spec", "replicas")
	hostdArgs, _, _ := unstructured.NestedStringSlice(deployment.Object, "spec", "hostdArgs")
	if _, err := p.checkPool(pool); err != nil {
		return err
	}
	list, err := p.machines.List(ctx, metav1.ListOptions{LabelSelector: labelDeployment + "=" + name})
	if err != nil {
		return err
	}
	machines := inRemovalOrder(list.Items)
	for _, machine := range machines[:max(0, len(machines)-int(replicas))] {
		if err := p.remove(ctx, &machine); err != nil {
			return err
		}
	}
	for range int(replicas) - len(machines) {
		if err := p.add(ctx, name, pool, hostdArgs); err != nil {
			return err
		}
	}
	if shown, _, _ := unstructured.NestedInt64(deployment.Object, "status", "replicas"); shown != replicas {
		_, err = p.deployments.Patch(ctx, name, types.MergePatchType, fmt.Appendf(nil, `{"status":{"replicas":%d}}`, replicas), metav1.PatchOptions{})
	}
	return err
}

// inRemovalOrder puts the annotated first and then the oldest, as Cluster API's policy Oldest does.
// It knows nothing of drains.
func inRemovalOrder(machines []unstructured.Unstructured) []unstructured.Unstructured {
	rank := func(machine unstructured.Unstructured) int {
		if _, annotated := machine.GetAnnotations()[annotationDelete]; annotated {
			return 0
		}
		return 1
	}
	return slices.SortedFunc(slices.Values(machines), func(a, b unstructured.Unstructured) int {
		return cmp.Or(cmp.Compare(rank(a), rank(b)), a.GetCreationTimestamp().Compare(b.GetCreationTimestamp().Time), cmp.Compare(a.GetName(), b.GetName()))
	})
}

func (p provider) add(ctx context.Context, deployment, pool string, hostdArgs []string) error {
	var host supervisor.Machine
	err := p.Dir.update(func(s *state) (err error) {
		host, err = s.claim(RoleHost, pool)
		return err
	})
	if err != nil {
		return err
	}
	address := map[string]any{"type": "InternalIP", "address": host.Address.Addr().String()}
	machine := newObject("Machine", deployment+"-"+host.Name, values{"host": host.Name}, values{"addresses": []any{address}})
	machine.SetLabels(map[string]string{labelDeployment: deployment})
	if _, err := p.machines.Create(ctx, machine, metav1.CreateOptions{}); err != nil {
		return err
	}
	return p.startOutsideHost(ctx, host, hostdArgs)
}

// remove cuts the power whatever runs there, and leaves the VMHost.
func (p provider) remove(ctx context.Context, machine *unstructured.Unstructured) error {
	name, _, _ := unstructured.NestedString(machine.Object, "spec", "host")
	hosts, err := p.Machines(ctx, RoleHost)
	if err == nil && slices.ContainsFunc(hosts, func(host Machine) bool { return host.Name == name }) {
		err = p.RemoveHost(ctx, name)
	}
	if err != nil {
		return err
	}
	return p.machines.Delete(ctx, machine.GetName(), metav1.DeleteOptions{})
}
