package devcluster

import (
	"context"
	"errors"
	"fmt"
	"os"
)

// startDNS runs CoreDNS on the control plane, behind the usual Service.
func (c *Cluster) startDNS(ctx context.Context) error {
	kubeconfig, err := c.kubeconfigOf("coredns")
	corefile := c.Dir.config("Corefile")
	if err := errors.Join(err, os.WriteFile(corefile, fmt.Appendf(nil, corefileText, kubeconfig), 0o644), c.apply(ctx, dnsObjects)); err != nil {
		return err
	}
	return c.supervisor.AddService(ctx, ControlPlane, c.service("coredns", "-conf", corefile))
}

// The cluster has no route to the outside, so no other name exists.
const corefileText = `cluster.local in-addr.arpa {
	errors
	kubernetes cluster.local in-addr.arpa {
		kubeconfig %q vmpool-dev
		pods insecure
	}
}
` + Registry + ` {
	hosts
}
. {
	template ANY ANY {
		rcode NXDOMAIN
	}
}
`

const dnsObjects = `
apiVersion: v1
kind: Service
metadata: {name: kube-dns, namespace: kube-system, labels: {k8s-app: kube-dns}}
spec:
  clusterIP: ` + dnsServiceIP + `
  ports: [{name: dns, port: 53, protocol: UDP}, {name: dns-tcp, port: 53, protocol: TCP}]
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: kube-dns, namespace: kube-system, labels: {kubernetes.io/service-name: kube-dns}}
addressType: IPv4
endpoints: [{addresses: [` + hubAddress + `], conditions: {ready: true}}]
ports: [{name: dns, port: 53, protocol: UDP}, {name: dns-tcp, port: 53, protocol: TCP}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: "devcluster:coredns"}
rules:
- {apiGroups: ["", discovery.k8s.io], resources: [endpoints, endpointslices, namespaces, pods, services], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: "devcluster:coredns"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "devcluster:coredns"}
subjects: [{kind: User, name: coredns}]
`
