package translate

import (
	"cmp"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"
	"unicode/utf8"

	"google.golang.org/protobuf/proto"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/vmpool/vmpool/api/diskurl"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/kubelet/podspec"
)

var pullPolicies = map[corev1.PullPolicy]podv1.PullPolicy{
	"":                      podv1.PullPolicy_PULL_POLICY_IF_NOT_PRESENT,
	corev1.PullIfNotPresent: podv1.PullPolicy_PULL_POLICY_IF_NOT_PRESENT,
	corev1.PullAlways:       podv1.PullPolicy_PULL_POLICY_ALWAYS,
	corev1.PullNever:        podv1.PullPolicy_PULL_POLICY_NEVER,
}

var propagations = map[corev1.MountPropagationMode]podv1.Propagation{
	corev1.MountPropagationHostToContainer: podv1.Propagation_PROPAGATION_HOST_TO_CONTAINER,
	corev1.MountPropagationBidirectional:   podv1.Propagation_PROPAGATION_BIDIRECTIONAL,
}

func (t *translator) containers() []*podv1.Container {
	var out []*podv1.Container
	for _, container := range t.pod.Spec.InitContainers {
		kind := podv1.ContainerKind_CONTAINER_KIND_INIT
		if podspec.IsSidecar(&container) {
			kind = podv1.ContainerKind_CONTAINER_KIND_SIDECAR
		}
		out = append(out, t.container(&container, kind))
	}
	for _, container := range t.pod.Spec.Containers {
		out = append(out, t.container(&container, podv1.ContainerKind_CONTAINER_KIND_REGULAR))
	}
	for i, ephemeral := range t.pod.Spec.EphemeralContainers {
		refusal := podspec.CheckEphemeral(t.pod, i)
		if i == podspec.MaxEphemeralContainers {
			// With the rest, the host would refuse every change to the pod.
			t.warn(podspec.ReasonUnsupported, refusal.Error())
			break
		}
		if refusal != nil {
			ephemeral.Env, ephemeral.EnvFrom = nil, nil
		}
		container := t.container(new(corev1.Container(ephemeral.EphemeralContainerCommon)), podv1.ContainerKind_CONTAINER_KIND_EPHEMERAL)
		container.TargetContainer = ephemeral.TargetContainerName
		if refusal != nil {
			container.ConfigError = refusal.Error()
		}
		out = append(out, container)
	}
	keys := t.keyring()
	for _, container := range out {
		container.Image.Credentials = keys.lookup(container.Image.Reference)
		if !t.budget.afford(proto.Size(container.Image)) {
			break
		}
	}
	return out
}

func (t *translator) container(in *corev1.Container, kind podv1.ContainerKind) *podv1.Container {
	out := &podv1.Container{
		Name:                       in.Name,
		Kind:                       kind,
		Image:                      &podv1.Image{Reference: in.Image, PullPolicy: pullPolicies[in.ImagePullPolicy]},
		WorkingDir:                 in.WorkingDir,
		Limits:                     t.limits(in),
		Security:                   security(t.pod.Spec.SecurityContext, in.SecurityContext),
		StartupProbe:               t.probe(in, in.StartupProbe),
		LivenessProbe:              t.probe(in, in.LivenessProbe),
		ReadinessProbe:             t.probe(in, in.ReadinessProbe),
		TerminationMessagePath:     in.TerminationMessagePath,
		TerminationMessageFromLogs: in.TerminationMessagePolicy == corev1.TerminationMessageFallbackToLogsOnError,
		Stdin:                      in.Stdin,
		StdinOnce:                  in.StdinOnce,
		Tty:                        in.TTY,
		Devices:                    devices(in),
	}
	out.Image.Download = t.bootsFromDisk() && diskurl.Is(in.Image)
	if lifecycle := in.Lifecycle; lifecycle != nil {
		out.PostStart = hook(in, lifecycle.PostStart)
		out.PreStop = hook(in, lifecycle.PreStop)
		out.StopSignal = string(ptr.Deref(lifecycle.StopSignal, ""))
	}
	if err := t.configure(in, out); err != nil {
		out.ConfigError = err.Error()
	}
	return out
}

// configure fills in what depends on the environment, or nothing if any of it fails.
func (t *translator) configure(in *corev1.Container, out *podv1.Container) error {
	env, err := t.environment(in)
	if err != nil {
		return err
	}
	mounts, err := t.mounts(in, env)
	if err != nil {
		return err
	}
	command, args := t.expandAll(in.Command, env), t.expandAll(in.Args, env)
	for _, word := range slices.Concat(command, args) {
		if !utf8.ValidString(word) {
			return errors.New("command or args expand a variable whose value is not UTF-8")
		}
	}
	out.Env, out.Mounts, out.Command, out.Args = env.list(), mounts, command, args
	return nil
}

func (t *translator) mounts(container *corev1.Container, env environment) ([]*podv1.Mount, error) {
	var out []*podv1.Mount
	for _, mount := range container.VolumeMounts {
		subPath, err := t.subPath(mount, env)
		if err != nil {
			return nil, err
		}
		recursive := ptr.Deref(mount.RecursiveReadOnly, corev1.RecursiveReadOnlyDisabled) != corev1.RecursiveReadOnlyDisabled
		out = append(out, &podv1.Mount{
			Volume:            mount.Name,
			Path:              path.Join("/", mount.MountPath),
			SubPath:           subPath,
			ReadOnly:          mount.ReadOnly,
			Propagation:       propagations[ptr.Deref(mount.MountPropagation, "")],
			RecursiveReadOnly: mount.ReadOnly && recursive,
		})
	}
	return out, nil
}

func (t *translator) subPath(mount corev1.VolumeMount, env environment) (string, error) {
	if mount.SubPathExpr == "" {
		return mount.SubPath, nil
	}
	var missing []string
	expanded := expand(mount.SubPathExpr, func(name string) (string, bool) {
		if env[name] == "" {
			missing = append(missing, name)
		}
		return env[name], t.budget.afford(len(env[name]))
	})
	switch {
	case len(missing) > 0:
		slices.Sort(missing)
		return "", fmt.Errorf("missing value for %s", strings.Join(slices.Compact(missing), ", "))
	case !utf8.ValidString(expanded):
		return "", fmt.Errorf("subPathExpr %q expands to a path that is not UTF-8", mount.SubPathExpr)
	case path.IsAbs(expanded):
		return "", fmt.Errorf("subPathExpr %q must not expand to an absolute path", mount.SubPathExpr)
	case slices.Contains(strings.Split(expanded, "/"), ".."):
		return "", fmt.Errorf("subPathExpr %q must not expand to a path that contains '..'", mount.SubPathExpr)
	}
	return expanded, nil
}

func (t *translator) limits(container *corev1.Container) *podv1.Limits {
	return &podv1.Limits{
		MilliCpuRequest:       podspec.Amount(podspec.Resources(t.pod, container).Requests, corev1.ResourceCPU),
		MilliCpu:              t.limit(container, corev1.ResourceCPU),
		MemoryBytes:           t.limit(container, corev1.ResourceMemory),
		EphemeralStorageBytes: t.limit(container, corev1.ResourceEphemeralStorage),
	}
}

// limit returns the container's limit, else the pod's, else zero.
func (t *translator) limit(container *corev1.Container, name corev1.ResourceName) int64 {
	whole := ptr.Deref(t.pod.Spec.Resources, corev1.ResourceRequirements{})
	return cmp.Or(podspec.Amount(podspec.Resources(t.pod, container).Limits, name), podspec.Amount(whole.Limits, name))
}

func security(podContext *corev1.PodSecurityContext, containerContext *corev1.SecurityContext) *podv1.Security {
	pod := ptr.Deref(podContext, corev1.PodSecurityContext{})
	own := ptr.Deref(containerContext, corev1.SecurityContext{})
	seccomp := cmp.Or(own.SeccompProfile, pod.SeccompProfile)
	out := &podv1.Security{
		User:            id(cmp.Or(own.RunAsUser, pod.RunAsUser)),
		Group:           id(cmp.Or(own.RunAsGroup, pod.RunAsGroup)),
		StrictGroups:    ptr.Deref(pod.SupplementalGroupsPolicy, "") == corev1.SupplementalGroupsPolicyStrict,
		RunAsNonRoot:    ptr.Deref(cmp.Or(own.RunAsNonRoot, pod.RunAsNonRoot), false),
		Privileged:      ptr.Deref(own.Privileged, false),
		NoNewPrivileges: !ptr.Deref(own.AllowPrivilegeEscalation, true),
		ReadOnlyRoot:    ptr.Deref(own.ReadOnlyRootFilesystem, false),
		DefaultSeccomp:  seccomp != nil && seccomp.Type == corev1.SeccompProfileTypeRuntimeDefault,
		UnmaskedProc:    ptr.Deref(own.ProcMount, "") == corev1.UnmaskedProcMount,
	}
	for _, group := range pod.SupplementalGroups {
		out.SupplementalGroups = append(out.SupplementalGroups, uint32(group))
	}
	capabilities := ptr.Deref(own.Capabilities, corev1.Capabilities{})
	for _, name := range capabilities.Add {
		out.AddCapabilities = append(out.AddCapabilities, string(name))
	}
	for _, name := range capabilities.Drop {
		out.DropCapabilities = append(out.DropCapabilities, string(name))
	}
	return out
}
