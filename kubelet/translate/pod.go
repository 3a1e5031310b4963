// Package translate turns a Kubernetes pod into the description that hosts and guests read. It
// does no I/O of its own: the objects that a pod refers to come from a Sources.
package translate

import (
	"net/netip"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/kubelet/podspec"
	"github.com/vmpool/vmpool/kubelet/podstatus"
)

// Sources gives the objects that one pod refers to, in that pod's namespace. An object that does
// not exist gives a NotFound error of the API. Callers do not change what they are given.
type Sources interface {
	ConfigMap(name string) (*corev1.ConfigMap, error)
	Secret(name string) (*corev1.Secret, error)
	// Services returns the "kubernetes" Service of the default namespace, followed by those of
	// the pod's namespace if links is set.
	Services(links bool) ([]*corev1.Service, error)
	// Token returns a token of the pod's service account that is bound to the pod.
	Token(audience string, lifetime time.Duration) (string, error)
}

// Cluster holds the settings that are the same for all pods.
type Cluster struct {
	DNS    []netip.Addr
	Domain string
}

// Placement is where a pod runs.
type Placement struct {
	Machine       *podv1.Machine
	PodIP, HostIP string
}

// Result is a pod's description, as far as it can be resolved now.
type Result struct {
	// Pod can always be sent to a host that already runs the pod.
	Pod *podv1.Pod
	// Held means that the pod must not start yet. A warning says why.
	Held bool
	// OverLimit names the limit that holds the pod, if one does.
	OverLimit string
	Warnings  []*podv1.Event
}

type translator struct {
	pod       *corev1.Pod
	placement Placement
	cluster   Cluster
	sources   Sources
	result    Result
	budget    budget
}

var restartPolicies = map[corev1.RestartPolicy]podv1.RestartPolicy{
	"":                            podv1.RestartPolicy_RESTART_POLICY_ALWAYS,
	corev1.RestartPolicyAlways:    podv1.RestartPolicy_RESTART_POLICY_ALWAYS,
	corev1.RestartPolicyOnFailure: podv1.RestartPolicy_RESTART_POLICY_ON_FAILURE,
	corev1.RestartPolicyNever:     podv1.RestartPolicy_RESTART_POLICY_NEVER,
}

// Pod describes a pod that podspec.Check accepts. The same inputs give the same description.
func Pod(pod *corev1.Pod, placement Placement, cluster Cluster, sources Sources) Result {
	t := &translator{pod: pod, placement: placement, cluster: cluster, sources: sources}
	grace := ptr.Deref(pod.Spec.TerminationGracePeriodSeconds, corev1.DefaultTerminationGracePeriodSeconds)
	out := &podv1.Pod{
		Uid:                        string(pod.UID),
		Namespace:                  pod.Namespace,
		Name:                       pod.Name,
		Machine:                    placement.Machine,
		Network:                    t.network(),
		RestartPolicy:              restartPolicies[pod.Spec.RestartPolicy],
		Containers:                 t.containers(),
		GracePeriod:                seconds(grace),
		ShareProcessNamespace:      ptr.Deref(pod.Spec.ShareProcessNamespace, false),
		EphemeralStorageLimitBytes: podspec.EphemeralStorageLimit(pod),
	}
	t.shedEnvironment(out.Containers)
	out.Volumes = t.volumes()
	t.shedFiles(out.Volumes)
	if security := pod.Spec.SecurityContext; security != nil {
		out.FsGroup = id(security.FSGroup)
		out.Sysctls = sysctls(security.Sysctls)
	}
	if deadline, ok := podstatus.Deadline(pod); ok {
		out.Deadline = timestamppb.New(deadline)
	}
	if pod.DeletionTimestamp != nil {
		out.Stop = &podv1.Stop{GracePeriod: seconds(ptr.Deref(pod.DeletionGracePeriodSeconds, grace))}
	}
	t.result.Pod = out
	return t.result
}

func (t *translator) bootsFromDisk() bool { return t.placement.Machine.GetDiskBoot() != nil }

func (t *translator) warn(reason, message string) {
	t.result.Warnings = append(t.result.Warnings, &podv1.Event{Warning: true, Reason: reason, Message: message})
}

func (t *translator) hold(reason, message string) {
	t.result.Held = true
	t.warn(reason, message)
}

// sysctls accepts both spellings. Where a slash comes first, dots and slashes swap roles.
func sysctls(list []corev1.Sysctl) map[string]string {
	if len(list) == 0 {
		return nil
	}
	out := map[string]string{}
	for _, sysctl := range list {
		name := sysctl.Name
		if i := strings.IndexAny(name, "./"); i >= 0 && name[i] == '/' {
			name = strings.NewReplacer("/", ".", ".", "/").Replace(name)
		}
		out[name] = sysctl.Value
	}
	return out
}

// seconds clamps to a century, since the API allows periods that overflow a time.Duration.
func seconds[N int32 | int64](n N) *durationpb.Duration {
	const century = 100 * 365 * 24 * 3600
	return &durationpb.Duration{Seconds: min(max(int64(n), 0), century)}
}

func id(n *int64) *uint32 {
	if n == nil {
		return nil
	}
	return new(uint32(*n))
}
