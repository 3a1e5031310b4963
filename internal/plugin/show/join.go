package show

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"slices"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/internal/plugin/cluster"
	"github.com/vmpool/vmpool/internal/plugin/output"
)

// joinNodes is how many nodes a host is given, so that it can renew its certificate when one is gone.
const joinNodes = 3

// Joining is the report of `join-command`.
type Joining struct {
	Pool          string   `json:"pool"`
	Controllers   []string `json:"controllers"`
	CAFingerprint string   `json:"caFingerprint"`
	Token         string   `json:"token"`
	Expires       string   `json:"expires,omitempty"`
	Command       string   `json:"command"`
}

// JoinCommand returns what makes a machine a host. With no addresses, they are the join Service's.
func JoinCommand(ctx context.Context, c *cluster.Client, pool cluster.Pool, addresses []string) (Joining, error) {
	namespace, err := pool.Namespace()
	if err != nil {
		return Joining{}, err
	}
	name := pool.Node.Name + "-join"
	secret, err := c.Kube.CoreV1().Secrets(namespace).Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return Joining{}, fmt.Errorf("read the join token: %w", err)
	}
	entry := func(key string) string { return strings.TrimSpace(string(secret.Data[key])) }
	j := Joining{Pool: pool.Name, Controllers: addresses, CAFingerprint: entry("ca-fingerprint"), Token: entry("token"), Expires: entry("expires")}
	for _, key := range []string{"token", "ca-fingerprint"} {
		if entry(key) == "" || output.Clean(entry(key)) != entry(key) {
			return Joining{}, fmt.Errorf("the entry %q of Secret %s/%s is empty or is no line of text: delete it, and a controller writes a new one", key, namespace, name)
		}
	}
	if expiry, err := time.Parse(time.RFC3339, j.Expires); err == nil && expiry.Before(time.Now()) {
		return Joining{}, fmt.Errorf("the join token expired at %s, and no controller has replaced it", j.Expires)
	}
	if len(addresses) == 0 {
		if j.Controllers, err = joinAddresses(ctx, c, namespace, name); err != nil {
			return Joining{}, err
		}
	}
	// printf is built into the shell, so the token is on no process's command line.
	j.Command = output.Command("printf", `%s\n`, j.Token) + " | " + output.Command("vmpool-join", j.Pool, strings.Join(j.Controllers, ","), j.CAFingerprint)
	return j, nil
}

func joinAddresses(ctx context.Context, c *cluster.Client, namespace, name string) (addresses []string, _ error) {
	service, err := c.Kube.CoreV1().Services(namespace).Get(ctx, name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return nil, fmt.Errorf("there is no Service %s/%s for outside machines: set the chart's joinService.type, or give --address", namespace, name)
	} else if err != nil {
		return nil, err
	}
	add := func(host string, port int32) {
		addresses = append(addresses, net.JoinHostPort(host, strconv.Itoa(int(port))))
	}
	switch service.Spec.Type {
	case corev1.ServiceTypeLoadBalancer:
		for _, ingress := range service.Status.LoadBalancer.Ingress {
			add(cmp.Or(ingress.IP, ingress.Hostname), service.Spec.Ports[0].Port)
		}
	case corev1.ServiceTypeNodePort:
		nodes, err := c.Kube.CoreV1().Nodes().List(ctx, metav1.ListOptions{LabelSelector: "!" + api.LabelPool})
		if err != nil {
			return nil, fmt.Errorf("list the nodes: %w", err)
		}
		for _, node := range nodes.Items {
			ready := slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
				return c.Type == corev1.NodeReady && c.Status == corev1.ConditionTrue
			})
			at := slices.IndexFunc(node.Status.Addresses, func(a corev1.NodeAddress) bool { return a.Type == corev1.NodeInternalIP })
			if ready && at >= 0 && len(addresses) < joinNodes {
				add(node.Status.Addresses[at].Address, service.Spec.Ports[0].NodePort)
			}
		}
	}
	if len(addresses) == 0 {
		return nil, fmt.Errorf("the %s Service %s/%s has no address outside the cluster yet: wait for one, or give --address", service.Spec.Type, namespace, name)
	}
	return addresses, nil
}

// Print writes the command alone, for a shell to read.
func (j Joining) Print(page *output.Page) { page.Line("%s", j.Command) }
