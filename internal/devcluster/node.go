package devcluster

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vmpool/vmpool/internal/debs"
	"github.com/vmpool/vmpool/internal/devcluster/certs"
	"github.com/vmpool/vmpool/internal/devcluster/supervisor"
)

func findNodePrograms(ctx context.Context, planned *state) (err error) {
	if planned.NodeFiles, err = debs.Unpack(ctx, "containerd", "runc", "containernetworking-plugins"); err != nil {
		return err
	}
	planned.Programs["containerd"] = filepath.Join(planned.NodeFiles, "usr/bin/containerd")
	for _, name := range []string{"nft", "/usr/sbin/nft"} {
		if planned.Programs["nft"], err = exec.LookPath(name); err == nil {
			return nil
		}
	}
	return errors.New("kube-proxy needs the program nft: run `make setup`, or install nftables")
}

func (c *Cluster) startRealNode(ctx context.Context) error {
	if !c.state.Options.hasNodes() {
		return nil
	}
	c.say("Starting CoreDNS and the stock kubelet %s", RealNode)
	machine, err := c.state.claim(RoleNode, "")
	if err != nil {
		return err
	}
	if err := errors.Join(c.startDNS(ctx), c.writeMasqueradeRules(c.state.Options.Masquerade)); err != nil {
		return err
	}
	return c.addNode(ctx, machine, nil)
}

func (c *Cluster) awaitNode(ctx context.Context, name string) error {
	return c.await(ctx, "the kubelet of "+name, func(ctx context.Context) error {
		_, err := c.nodeTakesPods(ctx, name)
		return err
	})
}

// addNode starts a machine as a stock kubelet node.
func (c *Cluster) addNode(ctx context.Context, machine supervisor.Machine, labels map[string]string) error {
	machine.Serves = podRangeOfNode(machine.Address)
	address, podRange := machine.Address.Addr().String(), machine.Serves.String()
	serving := c.Dir.pair(machine.Name + "-kubelet")
	kubeletConfig, kubeletErr := c.kubeconfigOf("system:node:"+machine.Name, "system:nodes")
	proxyConfig := c.Dir.config(machine.Name + "-kube-proxy.kubeconfig")
	err := errors.Join(
		kubeletErr,
		c.Dir.writeKubeconfig(proxyConfig, apiServerAddress, certs.Identity{User: "system:kube-proxy"}),
		serving.Issue(c.Dir.pair("ca"), certs.Identity{User: machine.Name, Hosts: []string{machine.Name, address}}),
	)
	if err != nil {
		return err
	}
	node := &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: machine.Name, Labels: labels},
		Spec:       corev1.NodeSpec{PodCIDR: podRange, PodCIDRs: []string{podRange}},
	}
	if _, err := c.Kube.CoreV1().Nodes().Create(ctx, node, metav1.CreateOptions{}); err != nil {
		return err
	}

	machine.Sysctls = map[string]string{"ipv4/ip_forward": "1"}
	machine.BootCommand = c.masqueradeCommand()
	machine.Files["/etc/containerd/config.toml"] = fmt.Sprintf(containerdConfig, pauseImage, filepath.Join(c.state.NodeFiles, "usr/lib/cni"))
	machine.Files["/etc/containerd/dev-hosts/"+Registry+"/hosts.toml"] = fmt.Sprintf("[host.%q]\nca = %q\n", "https://"+Registry, c.Dir.CAFile())
	machine.Files["/etc/cni/dev.d/bridge.conflist"] = fmt.Sprintf(cniConfig, podRange)
	machine.Files["/etc/kubernetes/kubelet.yaml"] = fmt.Sprintf(kubeletSettings, c.Dir.CAFile(), serving.Cert(), serving.Key(), dnsServiceIP)
	machine.Files["/etc/kubernetes/kube-proxy.yaml"] = fmt.Sprintf(kubeProxySettings, proxyConfig, nodePodRange)
	containerd := c.service("containerd")
	containerd.Env = append(containerd.Env, proxyEnv...)
	machine.Services = []supervisor.Service{
		containerd,
		c.service("kubelet", "--config=/etc/kubernetes/kubelet.yaml", "--kubeconfig="+kubeletConfig, "--node-ip="+address),
		c.service("kube-proxy", "--config=/etc/kubernetes/kube-proxy.yaml"),
	}
	machine.HiddenDevices = uselessDevices()
	return c.supervisor.Add(ctx, machine)
}

// Root in a container or sandbox often may not lower OOM scores or raise limits, so nothing here asks to.
const (
	containerdConfig = `version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = %q
restrict_oom_score_adj = true
disable_apparmor = true
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = %q
conf_dir = "/etc/cni/dev.d"
[plugins."io.containerd.grpc.v1.cri".registry]
config_path = "/etc/containerd/dev-hosts"
`
	cniConfig = `{"cniVersion": "1.0.0", "name": "pods", "plugins": [{
  "type": "bridge", "bridge": "cni0", "isDefaultGateway": true, "hairpinMode": true,
  "ipam": {"type": "host-local", "dataDir": "/run/cni-ipam", "ranges": [[{"subnet": %q}]]}
}]}
`
	kubeletSettings = `apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {x509: {clientCAFile: %q}}
tlsCertFile: %q
tlsPrivateKeyFile: %q
clusterDNS: [%s]
clusterDomain: cluster.local
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
volumePluginDir: /var/lib/flex-volumes
featureGates: {KubeletInUserNamespace: true}
oomScoreAdj: 0
failSwapOn: false
makeIPTablesUtilChains: false
serializeImagePulls: false
# The disk is the real machine's, and may be nearly full for reasons of its own.
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 100Mi, nodefs.available: 100Mi, imagefs.available: 100Mi}
`
	kubeProxySettings = `apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
clientConnection: {kubeconfig: %q}
mode: nftables
clusterCIDR: %s
oomScoreAdj: 0
# Some conntrack settings have no namespace.
conntrack: {maxPerCore: 0, min: 0, tcpEstablishedTimeout: 0s, tcpCloseWaitTimeout: 0s}
`
)

func (c *Cluster) masqueradeCommand() []string {
	return []string{c.state.Programs["nft"], "--file", c.Dir.config("masquerade.nft")}
}

// writeMasqueradeRules stands in for the bridge plugin's own masquerading, which can't be changed
// under running pods.
func (c *Cluster) writeMasqueradeRules(on bool) error {
	rules := "table ip cni-masquerade\ndelete table ip cni-masquerade\n"
	if on {
		rules += fmt.Sprintf(`table ip cni-masquerade {
	chain postrouting {
		type nat hook postrouting priority srcnat;
		ip saddr %[1]s ip daddr != %[1]s masquerade
	}
}
`, nodePodRange)
	}
	return os.WriteFile(c.Dir.config("masquerade.nft"), []byte(rules), 0o644)
}

// SetMasquerade changes Options.Masquerade for new connections.
func (c *Cluster) SetMasquerade(ctx context.Context, on bool) error {
	if !c.state.Options.hasNodes() {
		return errors.New("the cluster has no ordinary pods to masquerade: start it with --real-node or --helm")
	}
	machines, err := c.Machines(ctx, "")
	if err := errors.Join(err, c.writeMasqueradeRules(on)); err != nil {
		return err
	}
	for _, machine := range machines {
		if !machine.On || !machine.status.Serves.IsValid() {
			continue
		}
		var stderr strings.Builder
		if err := c.Run(ctx, machine.Name, func(cmd *exec.Cmd) { cmd.Stderr = &stderr }, c.masqueradeCommand()...); err != nil {
			return fmt.Errorf("nft on %s: %w\n%s", machine.Name, err, &stderr)
		}
	}
	return nil
}
