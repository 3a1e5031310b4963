package devcluster

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"path/filepath"
	"strings"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/internal/devcluster/programs"
	"github.com/vmpool/vmpool/internal/devcluster/supervisor"
)

// Chart returns the directory of the Helm chart.
func (c *Cluster) Chart() string { return filepath.Join(c.state.Checkout, "deploy/helm/vmpool") }

// startPools starts the controllers and hosts, and waits for them and for the real node.
func (c *Cluster) startPools(ctx context.Context) error {
	options := c.state.Options
	install := c.startControllers
	if options.Helm {
		install = c.installCharts
	}
	if err := install(ctx); err != nil {
		return err
	}
	var hosts []string
	for i := range options.Hosts {
		machine, err := c.state.claim(RoleHost, options.Pools[i%len(options.Pools)])
		if err != nil {
			return err
		}
		if err := c.startHost(ctx, machine); err != nil {
			return err
		}
		hosts = append(hosts, machine.Name)
	}
	if options.hasNodes() {
		if err := c.awaitNode(ctx, RealNode); err != nil {
			return err
		}
		if err := c.startGateways(ctx, RealNode); err != nil {
			return err
		}
	}
	for _, host := range hosts {
		if err := c.awaitHost(ctx, host); err != nil {
			return err
		}
	}
	for i, pool := range options.Pools {
		if err := c.awaitPool(ctx, pool, i < options.Hosts); err != nil {
			return err
		}
	}
	return nil
}

// startControllers runs the replicas on machines of their own, with no rights but those that the chart gives.
func (c *Cluster) startControllers(ctx context.Context) error {
	options := c.state.Options
	if _, err := c.client(ctx, "kubectl", nil, "create", "--validate=false", "--filename="+filepath.Join(c.Chart(), "crds")); err != nil {
		return err
	}
	for _, pool := range options.Pools {
		c.say("Starting the controllers of pool %s", pool)
		if err := c.grantChartRights(ctx, pool); err != nil {
			return err
		}
		for range options.Controllers {
			machine, err := c.state.claim(RoleController, pool)
			if err != nil {
				return err
			}
			machine.Services = []supervisor.Service{c.controllerService(pool, machine.Address.Addr(), nil)}
			if err := c.supervisor.Add(ctx, machine); err != nil {
				return err
			}
		}
	}
	return nil
}

// grantChartRights creates the chart's RBAC objects, RuntimeClass and StorageClass, and writes a kubeconfig of its service account.
func (c *Cluster) grantChartRights(ctx context.Context, pool string) error {
	release := api.NodeName(pool)
	values, err := c.writeValues(pool)
	if err != nil {
		return err
	}
	manifests, err := c.client(ctx, "helm", nil, "template", release, c.Chart(), "--namespace="+Namespace, "--values="+values,
		"--kube-version="+programs.KubernetesVersion, "--show-only=templates/rbac.yaml", "--show-only=templates/runtimeclass.yaml",
		"--show-only=templates/storageclass.yaml")
	if err != nil {
		return err
	}
	if err := c.apply(ctx, string(manifests)); err != nil {
		return err
	}
	const year = 365 * 24 * 60 * 60
	token, err := c.Kube.CoreV1().ServiceAccounts(Namespace).CreateToken(ctx, release,
		&authenticationv1.TokenRequest{Spec: authenticationv1.TokenRequestSpec{ExpirationSeconds: new(int64(year))}}, metav1.CreateOptions{})
	if err != nil {
		return err
	}
	return c.Dir.writeKubeconfigFor(c.controllerKubeconfig(pool), apiServerAddress, &clientcmdapi.AuthInfo{Token: token.Status.Token})
}

func (c *Cluster) controllerKubeconfig(pool string) string {
	return c.Dir.config(api.NodeName(pool) + ".kubeconfig")
}

func (c *Cluster) awaitPool(ctx context.Context, pool string, hasHosts bool) error {
	return c.await(ctx, "the Node of pool "+pool, func(ctx context.Context) error {
		node, err := c.nodeTakesPods(ctx, api.NodeName(pool))
		if err == nil && hasHosts && node.Status.Allocatable.Memory().IsZero() {
			return errors.New("it has no capacity yet")
		}
		return err
	})
}

// Joining is what a host needs to join a pool.
type Joining struct {
	Token, CAFingerprint string
	// Controllers are the addresses at which the pool lets hosts join.
	Controllers []string
}

// Joining returns what a host that is no node needs to join a pool.
func (c *Cluster) Joining(ctx context.Context, pool string) (Joining, error) {
	var secret *corev1.Secret
	err := c.await(ctx, "the join token of pool "+pool, func(ctx context.Context) (err error) {
		secret, err = c.Kube.CoreV1().Secrets(Namespace).Get(ctx, api.NodeName(pool)+"-join", metav1.GetOptions{})
		return err
	})
	if err != nil {
		return Joining{}, err
	}
	joining := Joining{Token: string(secret.Data["token"]), CAFingerprint: strings.TrimSpace(string(secret.Data["ca-fingerprint"]))}
	if c.state.Options.Helm {
		node, err := c.Machine(ctx, RealNode)
		joining.Controllers = []string{netip.AddrPortFrom(node.Address, c.state.Options.joinNodePort(pool)).String()}
		return joining, err
	}
	joining.Controllers, err = c.controllerAddresses(ctx, pool, EnrolmentPort)
	return joining, err
}

// checkPool returns the pool of that name, or with no name, the first.
func (c *Cluster) checkPool(name string) (string, error) {
	for _, pool := range c.state.Options.Pools {
		if name == "" || name == pool {
			return pool, nil
		}
	}
	return "", fmt.Errorf("there is no pool %q; the cluster has: %s", name, strings.Join(c.state.Options.Pools, ", "))
}
