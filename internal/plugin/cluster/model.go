package cluster

import (
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/pool/fit"
	"github.com/vmpool/vmpool/scheduler"
)

// Model is a pool as the API shows it, for questions that the leader has not been asked. It lacks
// the leader's reservations and the finer differences between processors.
type Model struct {
	fit.Requester
	Hosts []scheduler.Host
	Pods  []corev1.Pod
}

// Model reads a pool.
func (c *Client) Model(ctx context.Context, name string) (*Model, error) {
	pool, err := c.Pool(ctx, name)
	if err != nil {
		return nil, err
	}
	hosts, err := c.Hosts(ctx, name)
	if err != nil {
		return nil, err
	}
	pods, err := c.BoundPods(ctx, name)
	if err != nil {
		return nil, err
	}
	nodes, err := c.Kube.CoreV1().Nodes().List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, fmt.Errorf("list the nodes: %w", err)
	}
	namespaces, err := c.Kube.CoreV1().Namespaces().List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, fmt.Errorf("list the namespaces: %w", err)
	}
	nodeLabels, namespaceLabels := map[string]map[string]string{}, map[string]map[string]string{}
	for _, node := range nodes.Items {
		nodeLabels[node.Name] = node.Labels
	}
	for _, namespace := range namespaces.Items {
		namespaceLabels[namespace.Name] = namespace.Labels
	}

	model := &Model{Pods: pods, Requester: fit.Requester{
		Sizing: pool.Sizing(), NodeLabels: pool.Node.Labels, NamespaceLabels: func(name string) map[string]string { return namespaceLabels[name] },
	}}
	neighbours := map[string][]*scheduler.Pod{}
	for i := range pods {
		described, _ := model.Pod(&pods[i]) // As for the leader, rules that cannot be read bind nobody else.
		host := HostOf(&pods[i])
		neighbours[host] = append(neighbours[host], described)
	}
	for _, host := range hosts {
		candidate := candidateOf(&host, nodeLabels[host.Spec.Enrolment.NodeName])
		candidate.SetPods(neighbours[host.Name])
		model.Hosts = append(model.Hosts, candidate)
	}
	return model, nil
}

func candidateOf(host *v1alpha1.VMHost, nodeLabels map[string]string) scheduler.Host {
	status := host.Status
	own := labels.Merge(status.Labels, nil)
	for _, key := range []string{corev1.LabelTopologyZone, corev1.LabelTopologyRegion} {
		if value, ok := nodeLabels[key]; ok {
			own[key] = value
		}
	}
	own = labels.Merge(own, host.Labels)
	own[corev1.LabelHostname], own[corev1.LabelArchStable] = host.Name, status.Architecture
	return scheduler.Host{
		Name: host.Name, Architecture: status.Architecture, Labels: own, Ready: Ready(host), Cordoned: Closed(host),
		Offered: Amounts(status.Offered), Used: Amounts(status.Used),
		Platform: scheduler.Platform{Architecture: status.Architecture, Accelerator: status.Accelerator, CPUModel: status.CPUModel},
	}
}
