package devcluster

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/internal/devcluster/programs"
)

// machineCRDs stand in for Cluster API's, with no more than the autoscaler reads of them.
//
//go:embed machine-crds.yaml
var machineCRDs string

var (
	clusterAPI         = schema.GroupVersion{Group: "cluster.x-k8s.io", Version: "v1beta2"}
	machineDeployments = clusterAPI.WithResource("machinedeployments")
	machineObjects     = clusterAPI.WithResource("machines")
)

const (
	labelDeployment  = "cluster.x-k8s.io/deployment-name"
	annotationDelete = "cluster.x-k8s.io/delete-machine"
)

// MachineDeployment returns the name of the object, in Namespace, whose replicas are hosts of a pool.
func MachineDeployment(pool string) string { return pool + "-hosts" }

// Autoscale makes a pool's MachineDeployment, with no replica at first, and starts the pool's
// controllers again to drive it, with args after its own. The hosts that `up` and `host add` make
// stay outside it. SetControllerArgs ends the autoscaling, and leaves the hosts.
func (c *Cluster) Autoscale(ctx context.Context, pool string, args ...string) error {
	if c.state.Options.Helm {
		return errors.New("autoscaling needs a cluster that was started without --helm")
	}
	pool, err := c.checkPool(pool)
	if err != nil {
		return err
	}
	name := MachineDeployment(pool)
	target := fmt.Sprintf("%s/%s/%s", machineDeployments.GroupResource(), Namespace, name)
	rights, err := c.client(ctx, "helm", nil, "template", api.NodeName(pool), c.Chart(), "--namespace="+Namespace, "--values="+c.Values(pool),
		"--set=controller.settings.autoscaleMaxHosts=3,controller.settings.autoscaleTarget="+target,
		"--kube-version="+programs.KubernetesVersion, "--show-only=templates/autoscale.yaml")
	if err != nil {
		return err
	}
	if _, err := c.client(ctx, "kubectl", strings.NewReader(machineCRDs+string(rights)), "apply", "--validate=false", "--filename=-"); err != nil {
		return err
	}
	objects, err := dynamic.NewForConfig(c.REST)
	if err != nil {
		return err
	}
	deployment := newObject("MachineDeployment", name, values{"pool": pool, "replicas": int64(0)}, values{"selector": labelDeployment + "=" + name})
	err = c.await(ctx, "the MachineDeployment resource", func(ctx context.Context) error {
		if _, err := objects.Resource(machineDeployments).Namespace(Namespace).Create(ctx, deployment, metav1.CreateOptions{}); !apierrors.IsAlreadyExists(err) {
			return err
		}
		return nil
	})
	if err != nil {
		return err
	}
	return c.SetControllerArgs(ctx, pool, append([]string{
		"--autoscale-target=" + target, "--autoscale-min-hosts=0", "--autoscale-max-hosts=3", "--autoscale-hold=30s",
	}, args...)...)
}

func newObject(kind, name string, spec, status map[string]any) *unstructured.Unstructured {
	return &unstructured.Unstructured{Object: map[string]any{
		"apiVersion": clusterAPI.String(), "kind": kind, "metadata": map[string]any{"name": name}, "spec": spec, "status": status,
	}}
}
