package pods

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/internal/pool/fit"
)

// daemonSetOf returns the name of the DaemonSet that controls the pod, if one does.
func daemonSetOf(pod *corev1.Pod) string {
	if owner := metav1.GetControllerOfNoCopy(pod); owner != nil && owner.Kind == "DaemonSet" && owner.APIVersion == "apps/v1" {
		return owner.Name
	}
	return ""
}

// holdDaemonSetPod keeps the pod Pending. Failing it would only make the DaemonSet create another.
func (p *pass) holdDaemonSetPod(ctx context.Context, owner string) error {
	message := fmt.Sprintf("DaemonSet %s/%s has put this pod on a pool, which is not one machine and starts no VM for it", p.pod.Namespace, owner)
	if err := p.writeHeld(ctx, reasonDaemonSet, message); err != nil {
		return err
	}
	if !p.reminderDue(p.pod.UID, p.memo) {
		return nil
	}
	// The pod's own affinity has been replaced with its node's name, so it is no guide.
	daemonSet, err := p.Client.AppsV1().DaemonSets(p.pod.Namespace).Get(ctx, owner, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return nil
	} else if err != nil {
		p.memo.remindAt = time.Time{}
		return err
	}
	command, err := exclusionCommand(daemonSet)
	if err != nil {
		return err
	}
	for _, object := range []runtime.Object{p.pod, daemonSet} {
		p.Recorder.Eventf(object, corev1.EventTypeWarning, reasonDaemonSet,
			"DaemonSet %s/%s has a pod on %s that stays Pending and stalls its rollouts. Keep it off pools with: %s",
			daemonSet.Namespace, daemonSet.Name, api.NodeName(p.Pool), command)
	}
	return nil
}

// exclusionCommand returns the shell command that keeps a DaemonSet off every pool. A patch replaces
// the whole list of terms, so the DaemonSet's own are repeated in it.
func exclusionCommand(daemonSet *appsv1.DaemonSet) (string, error) {
	terms := slices.Clone(fit.RequiredNodeTerms(&daemonSet.Spec.Template.Spec))
	if len(terms) == 0 {
		terms = make([]corev1.NodeSelectorTerm, 1)
	}
	for i := range terms {
		terms[i].MatchExpressions = append(slices.Clone(terms[i].MatchExpressions),
			corev1.NodeSelectorRequirement{Key: api.LabelPool, Operator: corev1.NodeSelectorOpDoesNotExist})
	}
	affinity, err := json.Marshal(corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{
		RequiredDuringSchedulingIgnoredDuringExecution: &corev1.NodeSelector{NodeSelectorTerms: terms},
	}})
	if err != nil {
		return "", err
	}
	patch := fmt.Sprintf(`{"spec":{"template":{"spec":{"affinity":%s}}}}`, affinity)
	return fmt.Sprintf("kubectl -n %s patch daemonset %s --patch '%s'",
		daemonSet.Namespace, daemonSet.Name, strings.ReplaceAll(patch, "'", `'\''`)), nil
}
