package cluster

import (
	"context"
	"encoding/json"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
	"k8s.io/utils/ptr"

	"github.com/vmpool/vmpool/api"
)

// usageTimeout is above the time for which a pool waits for its hosts' figures.
const usageTimeout = 10 * time.Second

// Usage is what a pod's containers take now.
type Usage struct{ MilliCPU, MemoryBytes int64 }

// Usage returns figures by pod. The pool's own are the fresher, but take a right that only
// administrators should have, so others get those of the metrics API.
func (c *Client) Usage(ctx context.Context, pool, namespace string) (map[types.NamespacedName]Usage, error) {
	usage := map[types.NamespacedName]Usage{}
	var summary stats.Summary
	if c.getJSON(ctx, &summary, "/api/v1/nodes", api.NodeName(pool), "proxy/stats/summary") == nil {
		for _, pod := range summary.Pods {
			if pod.CPU != nil && pod.Memory != nil {
				usage[types.NamespacedName{Namespace: pod.PodRef.Namespace, Name: pod.PodRef.Name}] = Usage{
					MilliCPU: int64(ptr.Deref(pod.CPU.UsageNanoCores, 0) / 1e6), MemoryBytes: int64(ptr.Deref(pod.Memory.WorkingSetBytes, 0)),
				}
			}
		}
		return usage, nil
	}

	var metrics struct {
		Items []struct {
			Metadata   metav1.ObjectMeta
			Containers []struct{ Usage corev1.ResourceList }
		}
	}
	path := []string{"/apis/metrics.k8s.io/v1beta1"}
	if namespace != metav1.NamespaceAll {
		path = append(path, "namespaces", namespace)
	}
	if err := c.getJSON(ctx, &metrics, append(path, "pods")...); err != nil {
		return nil, err
	}
	for _, pod := range metrics.Items {
		var sum Usage
		for _, container := range pod.Containers {
			sum.MilliCPU += container.Usage.Cpu().MilliValue()
			sum.MemoryBytes += container.Usage.Memory().Value()
		}
		usage[types.NamespacedName{Namespace: pod.Metadata.Namespace, Name: pod.Metadata.Name}] = sum
	}
	return usage, nil
}

func (c *Client) getJSON(ctx context.Context, into any, path ...string) error {
	ctx, cancel := context.WithTimeout(ctx, usageTimeout)
	defer cancel()
	body, err := c.Kube.CoreV1().RESTClient().Get().AbsPath(path...).SetHeader("Accept", "application/json").DoRaw(ctx)
	if err != nil {
		return err
	}
	return json.Unmarshal(body, into)
}
