package show

import (
	"os"
	"regexp"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/plugin/cluster"
	"github.com/vmpool/vmpool/internal/pool/fit"
	"github.com/vmpool/vmpool/internal/pool/placement"
	"github.com/vmpool/vmpool/internal/pool/volumes"
	"github.com/vmpool/vmpool/kubelet/podspec"
	"github.com/vmpool/vmpool/scheduler"
)

func TestEveryReasonOfTheSchedulerHasWords(t *testing.T) {
	source, err := os.ReadFile("../../../scheduler/reasons.go")
	require.NoError(t, err)
	reasons := regexp.MustCompile(`Reason = "(\w+)"`).FindAllStringSubmatch(string(source), -1)
	require.NotEmpty(t, reasons)
	unexplained := misfit{pod: &corev1.Pod{}, name: "a"}
	_, fallback := unexplained.explain("FromALaterRelease")
	for _, reason := range reasons {
		_, remedy := unexplained.explain(scheduler.Reason(reason[1]))
		assert.NotEqual(t, fallback, remedy, reason[1])
	}
}

func TestADrainPlanFillsItsTargetsAndSparesPodsThatNothingReplaces(t *testing.T) {
	pod := func(name, selector string, controlled bool) corev1.Pod {
		return corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{
				Name: name, Annotations: map[string]string{api.AnnotationHostSelector: selector}, OwnerReferences: []metav1.OwnerReference{{Controller: &controlled}},
			},
			Spec:   corev1.PodSpec{NodeName: "vmpool-blue", Containers: []corev1.Container{{Name: "main"}}},
			Status: corev1.PodStatus{PodIP: "10.0.0.2", Conditions: []corev1.PodCondition{placement.Placement{Host: "a", Generation: 1}.Condition()}},
		}
	}
	host := func(name string) scheduler.Host {
		room := scheduler.Resources{MilliCPU: 4000, MemoryBytes: 1 << 40, DiskBytes: 1 << 40, Pods: 1}
		return scheduler.Host{Name: name, Architecture: "amd64", Labels: map[string]string{"name": name}, Ready: true, Offered: room}
	}
	model := &cluster.Model{
		Requester: fit.Requester{Sizing: podspec.DefaultSizing()}, Hosts: []scheduler.Host{host("a"), host("b")},
		Pods: []corev1.Pod{pod("first", "", true), pod("second", "", true), pod("pinned", "name=a", true), pod("bare", "name=a", false)},
	}
	for force, want := range map[bool][]Fate{false: {Move, Wait, Evict, Wait}, true: {Move, Evict, Evict, Evict}} {
		var fates []Fate
		for _, step := range planDrain(model, "a", force) {
			fates = append(fates, step.Fate)
		}
		assert.Equal(t, want, fates)
	}
}

func TestEveryWaitForAVolumeHasAdvice(t *testing.T) {
	advice := func(reason string) string {
		return adviceOnHold(&corev1.Pod{Status: corev1.PodStatus{Conditions: []corev1.PodCondition{placement.Unplaced(0, reason, "")}}})
	}
	for _, reason := range []string{volumes.ReasonWaiting, volumes.ReasonInUse, volumes.ReasonUnavailable, volumes.ReasonLost} {
		assert.NotEqual(t, advice("FromALaterRelease"), advice(reason), reason)
	}
}

func TestAFullVMIsNotOfferedTheLimitsOfAnOrdinaryPod(t *testing.T) {
	host := &v1alpha1.VMHost{Status: v1alpha1.VMHostStatus{Offered: corev1.ResourceList{
		corev1.ResourceCPU: resource.MustParse("1"), corev1.ResourceMemory: resource.MustParse("400Mi"),
		corev1.ResourceEphemeralStorage: resource.MustParse("20Gi"), corev1.ResourcePods: resource.MustParse("1"),
	}}}
	remedy := func(boot string) string {
		pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Annotations: map[string]string{api.AnnotationBoot: boot}}}
		_, remedy := misfit{pod: pod, needs: Needs{MemoryBytes: 1 << 30}, host: host}.explain(scheduler.NoMemory)
		return remedy
	}
	assert.Contains(t, remedy("containers"), "limits within")
	assert.NotContains(t, remedy("disk"), "limits within")
}
