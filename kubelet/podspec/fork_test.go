package podspec

import (
	"testing"

	"github.com/stretchr/testify/assert"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vmpool/vmpool/api"
)

func forkable(name, config string) *corev1.Pod {
	token := "kube-api-access-" + name
	return &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: corev1.PodSpec{
		Containers: []corev1.Container{{
			Name: "main", Image: "busybox", Command: []string{"sleep", "inf"},
			VolumeMounts: []corev1.VolumeMount{{Name: "config", MountPath: "/config"}, {Name: token, MountPath: "/token"}},
			Resources:    corev1.ResourceRequirements{Requests: corev1.ResourceList{corev1.ResourceMemory: resource.MustParse("1Gi")}},
		}},
		Volumes: []corev1.Volume{
			{Name: "config", VolumeSource: corev1.VolumeSource{Secret: &corev1.SecretVolumeSource{SecretName: config}}},
			{Name: token, VolumeSource: corev1.VolumeSource{Projected: &corev1.ProjectedVolumeSource{}}},
		},
	}}
}

func TestAForkMayDifferOnlyInWhatItGetsAnew(t *testing.T) {
	saved := Digests(forkable("aaaaa", "first"))
	for want, edit := range map[string]func(*corev1.PodSpec){
		"": func(spec *corev1.PodSpec) {
			spec.Hostname, spec.ServiceAccountName, spec.RestartPolicy = "other", "other", corev1.RestartPolicyAlways
			spec.SecurityContext, spec.ShareProcessNamespace = &corev1.PodSecurityContext{}, new(false)
			spec.Containers[0].Resources.Requests[corev1.ResourceMemory] = resource.MustParse("1024Mi")
		},
		"spec.containers[main].image differs from the saved pod's":               func(spec *corev1.PodSpec) { spec.Containers[0].Image = "alpine" },
		"spec.containers[main].command is missing, but was set in the saved pod": func(spec *corev1.PodSpec) { spec.Containers[0].Command = nil },
		"spec.containers[main].volumeMounts differs from the saved pod's": func(spec *corev1.PodSpec) {
			spec.Containers[0].VolumeMounts[0].MountPath = "/etc"
		},
		"spec.volumes[config] differs from the saved pod's": func(spec *corev1.PodSpec) {
			spec.Volumes[0].VolumeSource = corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}}
		},
		"spec.containers[extra] is set, but was not in the saved pod": func(spec *corev1.PodSpec) {
			spec.Containers = append(spec.Containers, corev1.Container{Name: "extra", Image: "busybox"})
		},
	} {
		fork := forkable("bbbbb", "second")
		edit(&fork.Spec)
		if err := CheckFork(fork, saved); want == "" {
			assert.NoError(t, err)
		} else {
			assert.EqualError(t, err, "the spec does not match: "+want)
		}
	}
}

func TestTheHibernateAnnotation(t *testing.T) {
	read := func(value string) (bool, error) {
		return Hibernate(&corev1.Pod{ObjectMeta: metav1.ObjectMeta{Annotations: map[string]string{api.AnnotationHibernate: value}}})
	}
	for value, want := range map[string]bool{"true": true, " True\n": true, "false": false, "FALSE ": false} {
		sleeps, err := read(value)
		assert.NoError(t, err)
		assert.Equal(t, want, sleeps, value)
	}
	for _, value := range []string{"", "1", "yes", "tr ue"} {
		_, err := read(value)
		assert.ErrorContains(t, err, api.AnnotationHibernate, value)
	}
}

func TestRequestsAreThoseThatTheSchedulerCounts(t *testing.T) {
	memory := func(amount string) corev1.ResourceList {
		return corev1.ResourceList{corev1.ResourceMemory: resource.MustParse(amount)}
	}
	pod := forkable("aaaaa", "first")
	pod.Spec.Overhead = memory("1Mi")
	assert.EqualValues(t, gib+mib, Requests(pod).GetMemoryBytes())
	assert.Zero(t, Requests(pod).GetMilliCpu(), "the pool's defaults do not count")
	pod.Spec.InitContainers = []corev1.Container{{Name: "init", Resources: corev1.ResourceRequirements{Requests: memory("2Gi")}}}
	assert.EqualValues(t, 2*gib+mib, Requests(pod).GetMemoryBytes())
	pod.Spec.Resources = &corev1.ResourceRequirements{Requests: memory("3Gi")}
	assert.EqualValues(t, 3*gib+mib, Requests(pod).GetMemoryBytes())
}
