// Package cluster reads pools, their hosts and their pods from the Kubernetes API.
package cluster

import (
	"errors"

	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/vmpool/vmpool/internal/pool/vmhosts"
	"github.com/vmpool/vmpool/internal/pool/vmsnapshots"
)

// Client acts as the kubeconfig's user.
type Client struct {
	Kube        kubernetes.Interface
	VMHosts     vmhosts.Client
	VMSnapshots vmsnapshots.Client
}

// New makes no request.
func New(config *rest.Config) (*Client, error) {
	kube, kubeErr := kubernetes.NewForConfig(config)
	if kubeErr != nil {
		return nil, kubeErr
	}
	hosts, hostsErr := vmhosts.NewClient(config)
	snapshots, snapshotsErr := vmsnapshots.NewClient(config)
	return &Client{Kube: kube, VMHosts: hosts, VMSnapshots: snapshots}, errors.Join(hostsErr, snapshotsErr)
}
