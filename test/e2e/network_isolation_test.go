//go:build e2e

package e2e

import (
	"fmt"
	"maps"
	"net/netip"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/internal/devcluster"
	"github.com/vmpool/vmpool/internal/network"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

func (c *netCast) testGuards(l *netLab) {
	l.On(c.world.name, "ip", "address", "add", standInAddress+"/32", "dev", "lo")
	defer l.On(c.world.name, "ip", "address", "del", standInAddress+"/32", "dev", "lo")
	standIn := "tcp/" + standInAddress + ":8099"
	l.expect(c.inside, expectations{standIn: c.world.name + " sees "})

	closed := expectations{standIn: cutOff, "tcp/" + c.world.address + ":8099": c.world.name + " sees "}
	open := expectations{}
	for _, host := range []prober{c.outsideHost, c.insideHost, c.otherHost} {
		closed.both(host.address+":8099", cutOff)
		for _, port := range []string{"7443", "7446", "7947", "9811"} {
			target := "open/" + host.address + ":" + port
			closed[target], open[target] = cutOff, "open"
		}
	}
	l.Apply(fmt.Sprintf(`---
{apiVersion: v1, kind: Service, metadata: {name: to-host}, spec: {type: NodePort, ports: [{port: 80}]}}
---
{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, metadata: {name: to-host, labels: {kubernetes.io/service-name: to-host}},
  addressType: IPv4, ports: [{port: 8099}], endpoints: [{addresses: [%s]}]}`, c.insideHost.address))
	for target := range strings.FieldsSeq(l.Kubectl("get", "service", "to-host", "--output=jsonpath=open/{.spec.clusterIP}:80 open/"+c.node.address+":{.spec.ports[0].nodePort}")) {
		closed[target], open[target] = cutOff, "open"
	}
	l.expect(c.node, open)
	l.expect(c.outside, closed)

	// Forgeries get no answer anyway, so each leaves a note with the victim if it arrives.
	victim, host := c.inside.address, c.insideHost.address
	note := func(text string) string { return fmt.Sprintf("netprobe ask 5 note/%s:80/%s", victim, text) }
	l.Exec(c.outside.name, strings.NewReplacer("GATEWAY", network.Gateway, "OWN", c.outside.address, "FORGED", netip.MustParseAddr(c.outside.address).Next().String()).Replace(`set -e
		ip address add FORGED/32 dev eth0
		ip route replace default via GATEWAY dev eth0 onlink src FORGED
		`+note("forged-address")+`
		ip route replace default via GATEWAY dev eth0 onlink src OWN
		ip address del FORGED/32 dev eth0
		ip link set eth0 address 02:00:00:00:00:09
		arp -i eth0 -s GATEWAY `+network.GatewayMAC+`
		`+note("forged-mac")+`
		ip link set eth0 address `+network.GuestMAC+`
		arp -i eth0 -s GATEWAY `+network.GatewayMAC+`
		`+note("honest")))
	vni := l.PoolNode(harness.DefaultPool).Annotations[api.AnnotationOverlayVNI]
	for _, from := range []prober{c.outside, c.other, c.pod, c.world, c.node} {
		l.ask(from, "5", fmt.Sprintf("vxlan/%s:8473/%s/%s/from-%s", host, vni, victim, from.name))
	}
	l.expect(c.node, expectations{"notes/" + victim + ":80": "[from-" + c.node.name + " honest]"})
}

func (c *netCast) testPolicies(l *netLab) {
	foreign := l.NewNamespace(map[string]string{"project": "ops"})
	l.In(foreign).Create(ordinaryProbe("visitor", c.node.name))
	visitor := l.listening(foreign, "visitor")
	apply := func(spec string) {
		l.Apply("apiVersion: networking.k8s.io/v1\nkind: NetworkPolicy\nmetadata: {name: only}\nspec: {podSelector: {matchLabels: {name: outside}}, " + spec + "}")
	}
	self := expectations{}.both(c.services["outside"], "outside sees "+network.Gateway)
	for _, test := range []struct {
		name, rules string
		// Each maps a peer to the TCP ports, of 80 to 82, that are open to it.
		open map[prober]string
	}{
		{"deny all", `[]`, map[prober]string{c.inside: "", c.pod: ""}},
		{"allow all", `[{}]`, map[prober]string{c.inside: "80 81 82", visitor: "80 81 82"}},
		{"pods by label", `[{PEERS: [{podSelector: {matchExpressions: [{key: name, operator: In, values: [inside, pod, visitor]}]}}], ports: [{port: 80}]}]`,
			map[prober]string{c.inside: "80", c.pod: "80", c.other: "", visitor: ""}},
		{"a namespace or a pod", `[{PEERS: [{namespaceSelector: {matchLabels: {project: ops}}}, {podSelector: {matchLabels: {name: other}}}], ports: [{port: 81, endPort: 82}]}]`,
			map[prober]string{visitor: "81 82", c.other: "81 82", c.pod: ""}},
		{"a namespace and a pod, by a named port", `[{PEERS: [{namespaceSelector: {}, podSelector: {matchLabels: {name: visitor}}}], ports: [{port: named}]}]`,
			map[prober]string{visitor: "81", c.inside: ""}},
		{"a block with an exception", `[{PEERS: [{ipBlock: {cidr: 10.244.0.0/16, except: [` + c.pod.address + `/32]}}]}]`,
			map[prober]string{c.neighbour: "80 81 82", c.pod: "", c.inside: ""}},
	} {
		table := func(from, to prober, open string) expectations {
			want := expectations{}
			answer := func(port string) string {
				if strings.Contains(open, port) {
					return to.name + " sees " + from.address
				}
				return cutOff
			}
			for _, port := range []string{"80", "81", "82"} {
				want["tcp/"+to.address+":"+port] = answer(port)
			}
			if service, ok := c.services[to.name]; ok {
				want["tcp/"+service] = answer("80")
			}
			// A rule's ports are TCP unless it says otherwise.
			if want["udp/"+to.address+":80"] = answer("80"); strings.Contains(test.rules, "ports") {
				want["udp/"+to.address+":80"] = cutOff
			}
			return want
		}
		l.run(test.name, func(l *netLab) {
			apply("policyTypes: [Ingress, Egress], ingress: " + strings.ReplaceAll(test.rules, "PEERS", "from") + ", egress: " + strings.ReplaceAll(test.rules, "PEERS", "to"))
			egress := maps.Clone(self)
			for peer, open := range test.open {
				maps.Copy(egress, table(c.outside, peer, open))
			}
			l.expect(c.outside, egress)
			for peer, open := range test.open {
				l.expect(peer, table(peer, c.outside, open))
			}
		})
	}

	l.run("from the first packet and through a restart of hostd", func(l *netLab) {
		apply("policyTypes: [Egress], egress: [{to: [{podSelector: {matchLabels: {name: pod}}}]}]")
		l.expect(c.outside, expectations{"tcp/" + c.pod.address + ":80": "pod sees ", "tcp/" + c.neighbour.address + ":80": cutOff})
		leaker := vmProbe("leaker", harness.DefaultPool, "outside")
		leaker.Labels["name"] = "outside"
		leaker.Spec.Containers[0].Command[2] = fmt.Sprintf(
			"while :; do netprobe ask 5 note/%s:80/leak note/%s:80/$([ -e /late ] && echo late || echo early); sleep 0.1; done", c.neighbour.address, c.pod.address)
		l.Start(leaker)
		l.expect(c.node, expectations{"notes/" + c.pod.address + ":80": "[early]"})
		l.Devcluster("host", "restart", c.outsideHost.name)
		l.WaitExec(leaker.Name, "touch /late")
		l.expect(c.node, expectations{"notes/" + c.pod.address + ":80": "[early late]", "notes/" + c.neighbour.address + ":80": "[]"})
		l.Kubectl("delete", "pod", leaker.Name, "--now")
	})
	l.Kubectl("delete", "networkpolicy", "only")
	l.expect(c.outside, expectations{"tcp/" + c.neighbour.address + ":80": "neighbour sees ", "tcp/" + c.outsideHost.address + ":8099": cutOff})
}

func TestAddressesBelongToPods(t *testing.T) {
	const podRange = "10.208.0.0/30"
	e := harness.Private(t, "--hosts=2", "--controller-arg=--pod-range="+podRange, "--controller-arg=--pod-block-prefix=30")
	holders := map[string]string{}
	var waiting string
	for i := 0; waiting == ""; i++ {
		require.Less(t, i, 5, "more pods than addresses")
		if i == 1 {
			e.Devcluster("leader", "kill")
		}
		name := fmt.Sprintf("pod-%d", i)
		e.Create(harness.Pod(name, "httpd -p 80 -h /etc; "+harness.Idle))
		pod := e.WaitPod(name, "to be placed or refused", func(pod *corev1.Pod) bool {
			placed := harness.Condition(pod, api.ConditionPlaced)
			return placed.Status == corev1.ConditionTrue || strings.Contains(placed.Message, podRange)
		})
		if address := pod.Status.PodIP; address == "" {
			waiting = name
		} else {
			require.NotContains(t, holders, address)
			holders[address] = name
			e.WaitReady(name)
		}
	}
	require.Equal(t, corev1.PodPending, e.GetPod(waiting).Status.Phase)

	// The range is one block, so the second host's pods have addresses that are routed singly.
	hosts := map[string]bool{}
	for address, name := range holders {
		hosts[harness.HostOf(e.GetPod(name))] = true
		require.Equal(t, name, e.WaitExec("pod-0", "timeout 10 wget -qO- http://"+address+"/hostname"))
	}
	require.Len(t, hosts, 2)

	freed := e.GetPod("pod-1").Status.PodIP
	e.Kubectl("delete", "pod", "pod-1")
	require.Equal(t, freed, e.WaitReady(waiting).Status.PodIP)

	kubeconfig := filepath.Join(string(e.Dir), "config", api.NodeName(harness.DefaultPool)+".kubeconfig")
	rival := harness.Try(e.CommandOn(devcluster.ControlPlane, filepath.Join(harness.Checkout(), "bin/pool"),
		"--pool=rival", "--namespace="+devcluster.Namespace, "--kubeconfig="+kubeconfig, "--address=127.0.0.1", "--pod-range=10.208.0.0/16"))
	require.Error(t, rival.Err)
	require.Contains(t, rival.Stderr, `10.208.0.0/16 overlaps `+podRange+` of pool "default"`)
	require.Error(t, e.TryKubectl("get", "node", api.NodeName("rival")).Err)
}
