//go:build e2e

package e2e

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/vmpool/vmpool/internal/devcluster"
	"github.com/vmpool/vmpool/internal/network"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

// The outside host blocks this range in place of the clouds' own. It exists only on the dev
// cluster's control plane.
const standInRange, standInAddress = "198.51.100.0/24", "198.51.100.7"

// netCast is one of each kind of thing that talks.
type netCast struct {
	// VMs: on a host that is a node, on a host that is none, and in the other pool.
	inside, outside, other prober
	// Ordinary pods: on a gateway node, and on inside's host.
	pod, neighbour prober
	// Machines. The world is the control plane, which is no node.
	node, insideHost, outsideHost, otherHost, world prober
	// By pod name.
	services, nodePorts map[string]string
}

func (c *netCast) vms() []prober  { return []prober{c.inside, c.outside, c.other} }
func (c *netCast) pods() []prober { return append(c.vms(), c.pod, c.neighbour) }

func TestHelmNetwork(t *testing.T) {
	l := newNetLab(harness.Helm(t))
	outsideHost := l.Devcluster("host", "add", "--pool="+harness.DefaultPool, "--hostd-arg=--labels=outside=true", "--hostd-arg=--blocked-ranges="+standInRange)
	t.Cleanup(func() {
		l.Kubectl("delete", "pods", "--all", "--force", "--grace-period=0")
		l.Devcluster("host", "remove", outsideHost)
		l.Kubectl("delete", "vmhost", outsideHost)
	})
	c := &netCast{
		node: l.machine(devcluster.RealNode), world: l.machine(devcluster.ControlPlane), outsideHost: l.machine(outsideHost),
		insideHost: l.machine(l.Hosts(harness.DefaultPool, 1)[0]), otherHost: l.machine(l.Hosts(harness.SecondPool, 1)[0]),
		services: map[string]string{}, nodePorts: map[string]string{},
	}
	privileged := vmProbe("outside", harness.DefaultPool, "outside")
	privileged.Spec.Containers[0].SecurityContext = &corev1.SecurityContext{Privileged: new(true)}
	l.Create(vmProbe("inside", harness.DefaultPool, "!outside"), privileged, vmProbe("other", harness.SecondPool, "!outside"),
		ordinaryProbe("pod", c.node.name), ordinaryProbe("neighbour", c.insideHost.name))
	for name, probe := range map[string]*prober{"inside": &c.inside, "outside": &c.outside, "other": &c.other, "pod": &c.pod, "neighbour": &c.neighbour} {
		c.services[name], c.nodePorts[name] = l.expose(name)
		*probe = l.listening(l.Namespace, name)
	}
	for _, machine := range []prober{c.node, c.world, c.insideHost, c.outsideHost, c.otherHost} {
		l.serveOn(machine, "8099")
	}

	for _, masquerade := range []string{"off", "on"} {
		l.Devcluster("masquerade", masquerade)
		l.run("reachability with masquerading "+masquerade, c.testReachability)
		l.run("transfers with masquerading "+masquerade, c.testTransfers)
	}
	l.run("names", c.testNames)
	l.run("guards", c.testGuards)
	l.run("policies", c.testPolicies)
	l.run("repair", c.testRepair)
	l.run("gateway loss", c.testGatewayLoss)
}

func (c *netCast) testReachability(l *netLab) {
	for _, from := range append(c.pods(), c.node, c.insideHost, c.otherHost) {
		want, fromVM := expectations{}, slices.Contains(c.vms(), from)
		for _, to := range c.pods() {
			if !fromVM && !slices.Contains(c.vms(), to) {
				continue
			}
			direct := to.name + " sees " + from.address
			byService := direct
			switch {
			case from == to:
				byService = to.name + " sees " + network.Gateway
			case from.namespace == "":
				// kube-proxy masquerades a node's own calls.
				byService = to.name + " sees "
			}
			want.both(to.address+":80", direct).both(c.services[to.name], byService)
			want["large/"+to.address+":80"] = direct
		}
		if fromVM {
			host := map[prober]prober{c.inside: c.insideHost, c.outside: c.outsideHost, c.other: c.otherHost}[from]
			want.both(c.node.address+":8099", c.node.name+" sees "+from.address)
			want.both(c.world.address+":8099", c.world.name+" sees "+host.address)
			for _, to := range []prober{c.inside, c.outside, c.neighbour} {
				want.both(c.node.address+":"+c.nodePorts[to.name], to.name+" sees ")
			}
		}
		l.expect(from, want)
	}

	l.expect(c.outsideHost, expectations{}.
		both(c.inside.address+":80", "inside sees "+c.outsideHost.address).both(c.outside.address+":80", "outside sees "+c.outsideHost.address))
	nodePorts := expectations{}
	for _, node := range []prober{c.node, c.insideHost, c.otherHost} {
		for _, to := range c.vms() {
			nodePorts.both(node.address+":"+c.nodePorts[to.name], to.name+" sees ")
		}
	}
	l.expect(c.world, nodePorts)
}

func (c *netCast) testTransfers(l *netLab) {
	for from, targets := range map[prober][]string{
		c.outside: {c.inside.address + ":80", c.services["other"], c.services["pod"], c.world.address + ":8099"},
		c.inside:  {c.pod.address + ":80"},
		c.pod:     {c.services["outside"]},
		c.node:    {c.inside.address + ":80"},
	} {
		for _, target := range targets {
			require.Equal(l.T, "intact", l.ask(from, "200", "bulk/"+target)["bulk/"+target], "10 MB from %s to %s and back", from.name, target)
		}
	}
	require.Equal(l.T, "1450", l.Exec(c.outside.name, "cat /sys/class/net/eth0/mtu"))
}

func (c *netCast) testNames(l *netLab) {
	l.Apply(`{"apiVersion": "v1", "kind": "Service", "metadata": {"name": "headless"}, "spec": {"clusterIP": "None", "selector": {"group": "headless"}}}`)
	l.Kubectl("label", "pods", c.outside.name, c.pod.name, "group=headless")
	members := []string{c.outside.address, c.pod.address}
	slices.Sort(members)
	for _, from := range []prober{c.inside, c.outside, c.neighbour} {
		l.expect(from, expectations{
			"dns/headless": strings.Join(members, " "), "tcp/other:8080": "other sees " + from.address,
			"api/kubernetes.default:443": "HTTP/1.0 200 OK",
		})
	}

	clusterDNS := l.Kubectl("get", "service", "kube-dns", "--namespace=kube-system", "--output=jsonpath={.spec.clusterIP}")
	const report = "sort /etc/resolv.conf; netprobe ask 30 dns/kubernetes.default.svc.cluster.local. | sed 's/error:.*/none/'"
	policies := []corev1.DNSPolicy{corev1.DNSClusterFirst, corev1.DNSClusterFirstWithHostNet, corev1.DNSDefault, corev1.DNSNone}
	for _, policy := range policies {
		name := strings.ToLower(string(policy))
		for _, pod := range []*corev1.Pod{vmProbe(name+"-vm", harness.DefaultPool, "!outside"), ordinaryProbe(name+"-stock", c.insideHost.name)} {
			pod.Spec.Containers[0].Command[2], pod.Spec.DNSPolicy = report, policy
			pod.Spec.DNSConfig = &corev1.PodDNSConfig{Searches: []string{"extra.example"}}
			if policy == corev1.DNSNone {
				pod.Spec.DNSConfig.Nameservers = []string{clusterDNS}
			}
			l.Create(pod)
		}
	}
	for _, policy := range policies {
		name := strings.ToLower(string(policy))
		l.WaitPhase(name+"-vm", corev1.PodSucceeded)
		l.WaitPhase(name+"-stock", corev1.PodSucceeded)
		got := l.Kubectl("logs", name+"-vm")
		require.Equal(l.T, l.Kubectl("logs", name+"-stock"), got, policy)
		if policy != corev1.DNSDefault {
			require.Contains(l.T, got, `:"10.96.0.1"`, policy)
		}
	}
}

func (c *netCast) testRepair(l *netLab) {
	l.On(c.outsideHost.name, "sh", "-ec", "ip route add 203.0.113.0/24 dev eth0; nft flush ruleset; ip route flush table all proto 118")
	l.On(c.node.name, "ip", "route", "flush", "proto", "118")
	l.expect(c.outside, expectations{"tcp/" + c.insideHost.address + ":8099": cutOff, "tcp/" + c.outsideHost.address + ":8099": cutOff}.
		both(c.services["pod"], "pod sees "+c.outside.address))
	require.Contains(l.T, l.On(c.outsideHost.name, "ip", "route"), "203.0.113.0/24")
}

func (c *netCast) testGatewayLoss(l *netLab) {
	routes := l.On(c.outsideHost.name, "ip", "route", "show", "table", "all", l.Options().PodRange(harness.SecondPool).String())
	via := regexp.MustCompile(`via (\S+)`).FindStringSubmatch(routes)
	require.NotNil(l.T, via, routes)
	// To the outside host, the gateway is now as good as dead.
	l.On(c.outsideHost.name, "nft", fmt.Sprintf(
		"add table ip loss; add chain ip loss out { type filter hook output priority 0; }; add rule ip loss out ip daddr %s udp dport 8473 drop", via[1]))
	defer l.On(c.outsideHost.name, "nft", "delete table ip loss")
	survivor := c.pod
	if via[1] == c.node.address {
		survivor = c.neighbour
	}
	l.expect(c.outside, expectations{"tcp/" + c.outsideHost.address + ":8099": cutOff}.
		both(c.services["other"], "other sees "+c.outside.address).both(c.services[survivor.name], survivor.name+" sees "+c.outside.address))
}
