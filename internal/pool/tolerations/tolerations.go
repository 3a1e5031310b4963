// Package tolerations keeps the pool's pods from being evicted while its controllers are away.
//
// Kubernetes gives every pod five minutes on a silent node, but a pool's VMs run on without a
// controller. The RuntimeClass and the webhook lift that limit at admission. This lifts it for the
// pods that passed neither: those sent by affinity or by node name, or during a webhook outage.
package tolerations

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	"github.com/vmpool/vmpool/internal/pool/podcache"
	"github.com/vmpool/vmpool/internal/pool/work"
)

const (
	// defaultSeconds is the API server's. Any other limit is the pod author's choice, and stays.
	defaultSeconds = 300
	workers        = 4
)

// Lifter removes the default time limit from the tolerations of the pool's pods.
type Lifter struct {
	Client kubernetes.Interface
	Pods   *podcache.Cache
	Logger *slog.Logger
}

// Run works until ctx ends.
func (l Lifter) Run(ctx context.Context) error {
	queue := work.NewQueue[types.UID]()
	defer queue.ShutDown()
	stop, err := l.Pods.OnChange(queue.Add)
	if err != nil {
		return err
	}
	defer stop()
	queue.Run(ctx, workers, l.Logger, l.lift)
	return nil
}

func (l Lifter) lift(ctx context.Context, uid types.UID) error {
	pod := l.Pods.ByUID(uid)
	if pod == nil || pod.DeletionTimestamp != nil || podcache.Ended(pod) {
		return nil
	}
	lifted, changed := withoutDefaultLimits(pod.Spec.Tolerations)
	if !changed {
		return nil
	}
	// The list is replaced whole, so the version keeps another writer's change from being lost.
	var patch struct {
		Metadata struct {
			ResourceVersion string `json:"resourceVersion"`
		} `json:"metadata"`
		Spec struct {
			Tolerations []corev1.Toleration `json:"tolerations"`
		} `json:"spec"`
	}
	patch.Metadata.ResourceVersion, patch.Spec.Tolerations = pod.ResourceVersion, lifted
	encoded, err := json.Marshal(patch)
	if err != nil {
		return err
	}
	_, err = l.Client.CoreV1().Pods(pod.Namespace).Patch(ctx, pod.Name, types.MergePatchType, encoded, metav1.PatchOptions{})
	if err != nil && !apierrors.IsNotFound(err) {
		return fmt.Errorf("lift the time limit from the tolerations of pod %s/%s: %w", pod.Namespace, pod.Name, err)
	}
	return nil
}

func withoutDefaultLimits(tolerations []corev1.Toleration) (lifted []corev1.Toleration, changed bool) {
	for _, toleration := range tolerations {
		silentNode := toleration.Key == corev1.TaintNodeNotReady || toleration.Key == corev1.TaintNodeUnreachable
		if silentNode && toleration.TolerationSeconds != nil && *toleration.TolerationSeconds == defaultSeconds {
			toleration.TolerationSeconds, changed = nil, true
		}
		lifted = append(lifted, toleration)
	}
	return lifted, changed
}
