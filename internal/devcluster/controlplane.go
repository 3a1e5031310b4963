package devcluster

import (
	"cmp"
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/vmpool/vmpool/internal/devcluster/certs"
	"github.com/vmpool/vmpool/internal/devcluster/supervisor"
)

const (
	kubeletClientUser = "kube-apiserver-kubelet-client"
	// defaultNodeGracePeriod is Kubernetes' own.
	defaultNodeGracePeriod = 50 * time.Second
	auditPolicyFile        = "audit-policy.yaml"
)

const auditPolicy = `
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived]
rules:
- level: Metadata
  userGroups: ["system:serviceaccounts:` + Namespace + `"]
  verbs: [create, update, patch, delete, deletecollection]
`

func writeCertificates(dir Dir) error {
	if err := os.MkdirAll(dir.path(configDir), 0o755); err != nil {
		return err
	}
	ca, frontProxyCA := dir.pair("ca"), dir.pair("front-proxy-ca")
	return errors.Join(
		ca.MakeAuthority("vmpool dev cluster"),
		frontProxyCA.MakeAuthority("vmpool dev cluster's front proxy"),
		dir.pair("service-accounts").MakeAuthority("service accounts"),
		dir.pair("front-proxy").Issue(frontProxyCA, certs.Identity{User: "front-proxy-client"}),
		dir.pair("kubelet-client").Issue(ca, certs.Identity{User: kubeletClientUser}),
		dir.pair("registry").Issue(ca, certs.Identity{User: Registry, Hosts: []string{Registry}}),
		dir.pair("kube-apiserver").Issue(ca, certs.Identity{User: "kube-apiserver", Hosts: []string{
			"127.0.0.1", hubAddress, apiServiceIP, "kubernetes", "kubernetes.default", "kubernetes.default.svc", "kubernetes.default.svc.cluster.local",
		}}),
	)
}

// writeKubeconfig writes a kubeconfig with a new client certificate in it.
func (d Dir) writeKubeconfig(path, server string, identity certs.Identity) error {
	pair := d.pair(filepath.Base(path))
	if err := pair.Issue(d.pair("ca"), identity); err != nil {
		return err
	}
	return d.writeKubeconfigFor(path, server, &clientcmdapi.AuthInfo{ClientCertificate: pair.Cert(), ClientKey: pair.Key()})
}

func (d Dir) writeKubeconfigFor(path, server string, user *clientcmdapi.AuthInfo) error {
	const name = "vmpool-dev"
	config := clientcmdapi.Config{
		Clusters:       map[string]*clientcmdapi.Cluster{name: {Server: "https://" + server, CertificateAuthority: d.CAFile()}},
		AuthInfos:      map[string]*clientcmdapi.AuthInfo{name: user},
		Contexts:       map[string]*clientcmdapi.Context{name: {Cluster: name, AuthInfo: name}},
		CurrentContext: name,
	}
	if err := clientcmdapi.FlattenConfig(&config); err != nil {
		return err
	}
	return clientcmd.WriteToFile(config, path)
}

// kubeconfigOf writes the kubeconfig of a program in the cluster, and returns its path.
func (c *Cluster) kubeconfigOf(user string, groups ...string) (string, error) {
	path := c.Dir.config(strings.ReplaceAll(user, ":", "-") + ".kubeconfig")
	return path, c.Dir.writeKubeconfig(path, apiServerAddress, certs.Identity{User: user, Groups: groups})
}

func (c *Cluster) startControlPlane(ctx context.Context) error {
	c.say("Starting the control plane")
	if err := os.WriteFile(c.Dir.config(auditPolicyFile), []byte(auditPolicy), 0o644); err != nil {
		return err
	}
	etcd := c.service("etcd", "--data-dir=/var/lib/etcd", "--unsafe-no-fsync", "--logger=zap", "--log-level=warn",
		"--listen-client-urls=http://127.0.0.1:2379", "--advertise-client-urls=http://127.0.0.1:2379")
	if err := errors.Join(c.supervisor.AddService(ctx, ControlPlane, etcd), c.supervisor.AddService(ctx, ControlPlane, c.apiServer())); err != nil {
		return err
	}
	err := c.await(ctx, "the API server", func(ctx context.Context) error {
		return c.Kube.Discovery().RESTClient().Get().AbsPath("/readyz").MaxRetries(0).Do(ctx).Error()
	})
	if err != nil {
		return err
	}
	managerConfig, managerErr := c.kubeconfigOf("system:kube-controller-manager")
	schedulerConfig, schedulerErr := c.kubeconfigOf("system:kube-scheduler")
	ca := c.Dir.pair("ca")
	common := []string{"--leader-elect=false", "--secure-port=0", "--kube-api-qps=200", "--kube-api-burst=400"}
	return errors.Join(
		managerErr, schedulerErr,
		c.supervisor.AddService(ctx, ControlPlane, c.service("kube-scheduler", append(common, "--kubeconfig="+schedulerConfig)...)),
		c.supervisor.AddService(ctx, ControlPlane, c.service("kube-controller-manager", append(common,
			"--kubeconfig="+managerConfig, "--use-service-account-credentials",
			"--service-account-private-key-file="+c.Dir.pair("service-accounts").Key(), "--root-ca-file="+ca.Cert(),
			"--cluster-signing-cert-file="+ca.Cert(), "--cluster-signing-key-file="+ca.Key(),
			"--flex-volume-plugin-dir=/var/lib/flex-volumes", "--node-monitor-period=1s",
			"--node-monitor-grace-period="+cmp.Or(c.state.Options.NodeGracePeriod, defaultNodeGracePeriod).String(),
		)...)),
		c.apply(ctx, baseObjects),
	)
}

func (c *Cluster) apiServer() supervisor.Service {
	serving, accounts := c.Dir.pair("kube-apiserver"), c.Dir.pair("service-accounts")
	kubeletClient, frontProxy := c.Dir.pair("kubelet-client"), c.Dir.pair("front-proxy")
	service := c.service("kube-apiserver",
		"--etcd-servers=http://127.0.0.1:2379", "--advertise-address="+hubAddress, "--service-cluster-ip-range="+serviceRange,
		"--tls-cert-file="+serving.Cert(), "--tls-private-key-file="+serving.Key(), "--client-ca-file="+c.Dir.CAFile(),
		"--authorization-mode=Node,RBAC", "--enable-admission-plugins=NodeRestriction", "--allow-privileged",
		"--service-account-issuer=https://kubernetes.default.svc.cluster.local",
		"--service-account-key-file="+accounts.Cert(), "--service-account-signing-key-file="+accounts.Key(),
		"--kubelet-client-certificate="+kubeletClient.Cert(), "--kubelet-client-key="+kubeletClient.Key(),
		"--kubelet-certificate-authority="+c.Dir.CAFile(), "--kubelet-preferred-address-types=InternalIP,Hostname",
		"--proxy-client-cert-file="+frontProxy.Cert(), "--proxy-client-key-file="+frontProxy.Key(),
		"--requestheader-client-ca-file="+c.Dir.pair("front-proxy-ca").Cert(), "--requestheader-allowed-names=front-proxy-client",
		"--requestheader-username-headers=X-Remote-User", "--requestheader-group-headers=X-Remote-Group",
		"--requestheader-extra-headers-prefix=X-Remote-Extra-",
		// No kube-proxy runs here, so webhooks and aggregated APIs are dialled at their endpoints.
		"--enable-aggregator-routing",
	)
	if c.state.Options.AuditLog {
		service.Args = append(service.Args, "--audit-policy-file="+c.Dir.config(auditPolicyFile), "--audit-log-path="+c.Dir.AuditLog())
	}
	return service
}

const baseObjects = `
apiVersion: v1
kind: Namespace
metadata: {name: ` + Namespace + `}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: "devcluster:kubelet-client"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:kubelet-api-admin"}
subjects: [{kind: User, name: ` + kubeletClientUser + `}]
`

func (c *Cluster) apply(ctx context.Context, manifests string) error {
	_, err := c.client(ctx, "kubectl", strings.NewReader(manifests), "create", "--validate=false", "--filename=-")
	return err
}

// awaitControlPlane waits for what admission and the kubelet need of a namespace before its first pod.
func (c *Cluster) awaitControlPlane(ctx context.Context) error {
	return c.await(ctx, "the controller manager", func(ctx context.Context) error {
		_, noAccount := c.Kube.CoreV1().ServiceAccounts(metav1.NamespaceDefault).Get(ctx, "default", metav1.GetOptions{})
		_, noCA := c.Kube.CoreV1().ConfigMaps(metav1.NamespaceDefault).Get(ctx, "kube-root-ca.crt", metav1.GetOptions{})
		return errors.Join(noAccount, noCA)
	})
}
