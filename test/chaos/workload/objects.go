package workload

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"

	"github.com/google/go-containerregistry/pkg/v1/empty"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/internal/devcluster"
	"github.com/vmpool/vmpool/internal/devcluster/images"
	"github.com/vmpool/vmpool/test/chaos/beat"
	"github.com/vmpool/vmpool/test/chaos/history"
	"github.com/vmpool/vmpool/test/chaos/observe"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

const (
	image = devcluster.Registry + "/chaos:1"
	// beatsOfAJob take three seconds.
	beatsOfAJob = 12
)

var everyPod = map[string]string{"app": "chaos"}

func (w *Workload) pushImage(ctx context.Context) error {
	dir, err := os.MkdirTemp("", "vmpool-chaos-guest-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	build := exec.CommandContext(ctx, "go", "build", "-ldflags=-s -w", "-o", dir, "./test/chaos/guest")
	build.Dir, build.Env = harness.Checkout(), append(os.Environ(), "CGO_ENABLED=0")
	if output, err := build.CombinedOutput(); err != nil {
		return fmt.Errorf("build the pods' program: %w\n%s", err, output)
	}
	program, err := os.ReadFile(filepath.Join(dir, "guest"))
	if err != nil {
		return err
	}
	built, err := images.Extend(empty.Image, nil, images.File{Path: "guest", Content: program})
	if err != nil {
		return err
	}
	return w.Cluster.Push(ctx, image, built)
}

func service() *corev1.Service {
	return &corev1.Service{
		ObjectMeta: metav1.ObjectMeta{Name: "chaos"},
		Spec:       corev1.ServiceSpec{Selector: everyPod, Ports: []corev1.ServicePort{{Protocol: corev1.ProtocolUDP, Port: beat.Port}}},
	}
}

// pod returns one of the smallest size, so that all share a template.
func (w *Workload) pod(name string, role history.Role) *corev1.Pod {
	beats, policy := 0, corev1.RestartPolicyAlways
	switch role {
	case history.Once:
		beats, policy = beatsOfAJob, corev1.RestartPolicyNever
	case history.Retried:
		beats, policy = beatsOfAJob, corev1.RestartPolicyOnFailure
	}
	return harness.OnPool(&corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{"app": everyPod["app"], observe.LabelRole: string(role)}},
		Spec: corev1.PodSpec{
			RestartPolicy: policy, AutomountServiceAccountToken: new(false), EnableServiceLinks: new(false), DNSPolicy: corev1.DNSDefault,
			TerminationGracePeriodSeconds: new(int64(10)),
			Volumes:                       []corev1.Volume{{Name: "state", VolumeSource: corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}}}},
			Containers: []corev1.Container{{
				Name: "main", Image: image, Command: []string{"/guest", "/state", w.serviceIP, strconv.Itoa(beats)},
				VolumeMounts: []corev1.VolumeMount{{Name: "state", MountPath: "/state"}},
				Resources: corev1.ResourceRequirements{Limits: corev1.ResourceList{
					corev1.ResourceMemory: resource.MustParse("64Mi"), corev1.ResourceEphemeralStorage: resource.MustParse("64Mi"),
				}},
			}},
		},
	}, api.DefaultPool)
}

func (w *Workload) statefulSet() *appsv1.StatefulSet {
	member := w.pod("", history.Member)
	return &appsv1.StatefulSet{
		ObjectMeta: metav1.ObjectMeta{Name: string(history.Member)},
		Spec: appsv1.StatefulSetSpec{
			Replicas: new(int32(members)), PodManagementPolicy: appsv1.ParallelPodManagement,
			Selector: &metav1.LabelSelector{MatchLabels: member.Labels},
			Template: corev1.PodTemplateSpec{ObjectMeta: member.ObjectMeta, Spec: member.Spec},
		},
	}
}
