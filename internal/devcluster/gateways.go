package devcluster

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vmpool/vmpool/api"
)

const gatewayPort = 7445

// startGateways makes a node that is no host route every pool's range, and waits until it does.
func (c *Cluster) startGateways(ctx context.Context, node string) error {
	for _, pool := range c.state.Options.Pools {
		// With Helm, the chart runs them.
		if !c.state.Options.Helm {
			if err := c.startGateway(ctx, node, pool); err != nil {
				return err
			}
		}
		err := c.await(ctx, fmt.Sprintf("the gateway of pool %s on %s", pool, node), func(ctx context.Context) error {
			current, err := c.Kube.CoreV1().Nodes().Get(ctx, node, metav1.GetOptions{})
			if err == nil && current.Labels[api.LabelGateway(pool)] == "" {
				return fmt.Errorf("the node lacks the label %s", api.LabelGateway(pool))
			}
			return err
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func (c *Cluster) startGateway(ctx context.Context, node, pool string) error {
	name := api.NodeName(pool) + "-gateway"
	var secret *corev1.Secret
	err := c.await(ctx, "the Secret "+name, func(ctx context.Context) (err error) {
		secret, err = c.Kube.CoreV1().Secrets(Namespace).Get(ctx, name, metav1.GetOptions{})
		return err
	})
	if err != nil {
		return err
	}
	credentials := c.Dir.config(node + "-" + name)
	if err := os.MkdirAll(credentials, 0o700); err != nil {
		return err
	}
	for file, content := range secret.Data {
		if err := os.WriteFile(filepath.Join(credentials, file), content, 0o600); err != nil {
			return err
		}
	}
	machine, err := c.Machine(ctx, node)
	if err != nil {
		return err
	}
	controllers, err := c.controllerAddresses(ctx, pool, gatewayPort)
	if err != nil {
		return err
	}
	gateway := c.service("hostd", "gateway", "--config=/dev/null", "--pool="+pool, "--node-name="+node, "--address="+machine.Address.String(),
		"--controllers="+strings.Join(controllers, ","), "--credentials-dir="+credentials, "--state-dir=/run/vmpool/"+pool)
	gateway.Name = "gateway-" + pool
	return c.supervisor.AddService(ctx, node, gateway)
}

// controllerAddresses returns a port of each of a pool's controller machines.
func (c *Cluster) controllerAddresses(ctx context.Context, pool string, port uint16) (addresses []string, err error) {
	controllers, err := c.Machines(ctx, RoleController)
	for _, controller := range controllers {
		if controller.Pool == pool {
			addresses = append(addresses, netip.AddrPortFrom(controller.Address, port).String())
		}
	}
	return addresses, err
}
