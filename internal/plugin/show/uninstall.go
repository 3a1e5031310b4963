package show

import (
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/plugin/cluster"
	"github.com/vmpool/vmpool/internal/plugin/output"
	"github.com/vmpool/vmpool/internal/pool/podcache"
	"github.com/vmpool/vmpool/kubelet/podspec"
)

const keptOnHosts = "Kept only on the hosts' disks, for a reinstall"

// Affected is an object that an uninstall would touch.
type Affected struct {
	Kind      string `json:"kind"`
	Namespace string `json:"namespace,omitempty"`
	Name      string `json:"name"`
	// Claim is that of a PersistentVolume, as NAMESPACE/NAME.
	Claim  string `json:"claim,omitempty"`
	Size   string `json:"size,omitempty"`
	Effect string `json:"effect"`
}

// UninstallReport is the report of `uninstall-check`.
type UninstallReport struct {
	Pool  string     `json:"pool"`
	Items []Affected `json:"items"`
}

// CheckUninstall lists what depends on a pool. A list that cannot be read is an error, since a
// report without it would look safe.
func CheckUninstall(ctx context.Context, c *cluster.Client, pool cluster.Pool) (UninstallReport, error) {
	report := UninstallReport{Pool: pool.Name, Items: []Affected{}}
	pods, err := c.BoundPods(ctx, pool.Name)
	if err != nil {
		return report, err
	}
	ephemeral := map[string]bool{}
	for i := range pods {
		for _, claim := range podspec.Claims(&pods[i]) {
			if claim.Ephemeral {
				ephemeral[pods[i].Namespace+"/"+claim.Name] = true
			}
		}
		report.Items = append(report.Items, Affected{Kind: "Pod", Namespace: pods[i].Namespace, Name: pods[i].Name, Effect: effectOnPod(&pods[i])})
	}

	snapshots, err := c.VMSnapshots.In(metav1.NamespaceAll).List(ctx, metav1.ListOptions{})
	if err != nil {
		return report, fmt.Errorf("list the snapshots: %w", err)
	}
	for _, snapshot := range snapshots.Items {
		if snapshot.Status.Pool == pool.Name || snapshot.Spec.Pool == pool.Name {
			report.Items = append(report.Items, Affected{
				Kind: "VMSnapshot", Namespace: snapshot.Namespace, Name: snapshot.Name, Size: snapshot.Status.Summary.Size, Effect: effectOnSnapshot(snapshot.Status),
			})
		}
	}

	volumes, err := c.Kube.CoreV1().PersistentVolumes().List(ctx, metav1.ListOptions{})
	if err != nil {
		return report, fmt.Errorf("list the persistent volumes: %w", err)
	}
	for _, volume := range volumes.Items {
		// Other classes can name the pool's provisioner too.
		if volume.Labels[api.LabelPool] != pool.Name && volume.Spec.StorageClassName != api.NodeName(pool.Name) {
			continue
		}
		affected := Affected{Kind: "PersistentVolume", Name: volume.Name, Size: volume.Spec.Capacity.Storage().String(), Effect: keptOnHosts}
		if claim := volume.Spec.ClaimRef; claim != nil {
			affected.Claim = claim.Namespace + "/" + claim.Name
		}
		if ephemeral[affected.Claim] && volume.Spec.PersistentVolumeReclaimPolicy != corev1.PersistentVolumeReclaimRetain {
			affected.Effect = "Deleted, since its claim goes with its pod"
		}
		report.Items = append(report.Items, affected)
	}

	namespaces, err := c.Kube.CoreV1().Namespaces().List(ctx, metav1.ListOptions{LabelSelector: api.LabelPool + "=" + pool.Name})
	if err != nil {
		return report, fmt.Errorf("list the namespaces: %w", err)
	}
	for _, namespace := range namespaces.Items {
		report.Items = append(report.Items, Affected{Kind: "Namespace", Name: namespace.Name, Effect: "Its new pods run on ordinary nodes, without a VM"})
	}
	return report, nil
}

func effectOnPod(pod *corev1.Pod) string {
	switch snapshot := pod.Annotations[api.AnnotationSnapshotOnDelete]; {
	case podcache.Ended(pod):
		return "Deleted, with its logs"
	case snapshot != "":
		return fmt.Sprintf("Deleted, and saved as %q only if that fits into the grace", snapshot)
	case cluster.PodCondition(pod, api.ConditionHibernated).Status == corev1.ConditionTrue:
		return "Deleted in its sleep, with its saved memory and disk"
	case cluster.HostOf(pod) == "":
		return "Deleted before it has started"
	}
	return "Deleted, with its VM's memory and disk"
}

func effectOnSnapshot(status v1alpha1.VMSnapshotStatus) string {
	switch {
	case status.Manifest == "":
		return "Kept, but it has not been taken yet"
	case status.Artifact != "":
		return "Kept on the hosts and in the registry"
	}
	return keptOnHosts
}

// Print writes a table.
func (r UninstallReport) Print(page *output.Page) {
	if len(r.Items) == 0 {
		page.Line("Pool %s has no pods, snapshots, volumes or namespaces.", r.Pool)
		return
	}
	output.Table(page, r.Items, []output.Column[Affected]{
		{Title: "KIND", Cell: func(a Affected) string { return a.Kind }},
		{Title: "NAMESPACE", Cell: func(a Affected) string { return a.Namespace }},
		{Title: "NAME", Cell: func(a Affected) string { return a.Name }},
		{Title: "CLAIM", Cell: func(a Affected) string { return a.Claim }},
		{Title: "SIZE", Cell: func(a Affected) string { return a.Size }},
		{Title: "ON UNINSTALL", Cell: func(a Affected) string { return a.Effect }},
	}...)
}
