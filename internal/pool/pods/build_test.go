package pods

import (
	"testing"

	"github.com/stretchr/testify/assert"
	corev1 "k8s.io/api/core/v1"

	"github.com/vmpool/vmpool/api"
	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/pool/pooltest"
)

func TestAPodShowsItsBuildWithoutAWriteOfItsOwn(t *testing.T) {
	const want = "QEMU 7.2.22, Linux 6.1.0, agent 1.0.0, bundle 0123456789ab"
	f := newFixture(t, map[string]int64{"a": 5}).lead()
	f.hosts["a"].Change(func(s *pooltest.HostState) {
		s.OnEnsure = func(request *hostv1.EnsurePodRequest) error {
			report := pooltest.RunningReport(request.GetPod(), request.GetGeneration())
			report.Build = &snapshotv1.Build{Bundle: "0123456789abcdef", Qemu: "7.2.22", Kernel: "6.1.0", Agent: "1.0.0"}
			s.Pods[report.GetUid()] = report
			return nil
		}
	})
	f.create("p")
	f.awaitRunning("p")
	assert.Equal(t, want, f.get("p").Annotations[api.AnnotationBuild])
	assert.Equal(t, 2, f.statusWrites(), "one to place and one for Ready")

	f.edit("p", func(pod *corev1.Pod) { pod.Annotations[api.AnnotationBuild] = "the user's word" })
	f.eventually("the annotation to be put right", func() bool { return f.get("p").Annotations[api.AnnotationBuild] == want })
}

func TestAHostThatIsTooOldIsPassedOverAndTheFieldIsNamed(t *testing.T) {
	f := newFixture(t, map[string]int64{"a": 5, "b": 5}).lead()
	f.hosts["a"].Change(func(s *pooltest.HostState) {
		s.OnEnsure = func(*hostv1.EnsurePodRequest) error {
			return pooltest.Refuse(&hostv1.Refusal{Reason: hostv1.Refusal_REASON_UNSUPPORTED, Message: "it does not know vmpool.pod.v1.Pod#11"})
		}
	})
	f.create("p")
	assert.Equal(t, "b", f.awaitRunning("p").Host)
	assert.Contains(t, f.awaitEvent("HostRefused"), "it does not know vmpool.pod.v1.Pod.sysctls")
}
