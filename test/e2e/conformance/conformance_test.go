package conformance

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

func TestCasesAreNamedAfterTheirFiles(t *testing.T) {
	cases, err := Load("testdata")
	require.NoError(t, err)
	for _, c := range cases {
		_, err := os.Stat(filepath.Join("testdata", c.Name+".yaml"))
		assert.NoError(t, err)
	}
}

func TestMistakesInACaseAreRefused(t *testing.T) {
	for annotations, want := range map[string]string{
		`{}`:                         "lacks the annotation",
		`{expect/status: "phase"}`:   "neither",
		`{expect/staus: "{.a}=b"}`:   "unknown expectation",
		`{expect/steps: "- exc: x"}`: "unknown field",
	} {
		_, err := parseCase("metadata: {annotations: " + annotations + "}")
		assert.ErrorContains(t, err, want)
	}
}

func TestNormalisingKeepsRealDifferences(t *testing.T) {
	newPod := func(run string, age time.Duration) *corev1.Pod {
		now := metav1.NewTime(time.Now().Add(-age))
		return &corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{Namespace: "namespace-" + run, UID: types.UID("uid-" + run)},
			Status: corev1.PodStatus{StartTime: &now, PodIP: "10.0.0." + run, ContainerStatuses: []corev1.ContainerStatus{{
				ContainerID: "runtime://" + run, ImageID: "digest",
				State: corev1.ContainerState{Terminated: &corev1.ContainerStateTerminated{StartedAt: now, FinishedAt: now, Message: "uid-" + run}},
			}}},
		}
	}
	reference := normalStatus(newPod("1", 0))
	require.Equal(t, reference, normalStatus(newPod("2", time.Minute)))
	assert.NotEqual(t, reference, normalStatus(newPod("2", 48*time.Hour)))
	for name, change := range map[string]func(*corev1.ContainerStatus){
		"no ID":    func(s *corev1.ContainerStatus) { s.ContainerID = "" },
		"image ID": func(s *corev1.ContainerStatus) { s.ImageID = "other" },
		"message":  func(s *corev1.ContainerStatus) { s.State.Terminated.Message = "other" },
		"no time":  func(s *corev1.ContainerStatus) { s.State.Terminated.StartedAt = metav1.Time{} },
	} {
		pod := newPod("2", 0)
		change(&pod.Status.ContainerStatuses[0])
		assert.NotEqual(t, reference, normalStatus(pod), name)
	}
}
