package podspec

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/utils/ptr"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/api/diskurl"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

// NoForks is why a full VM neither starts from a VMSnapshot nor is saved as one.
const NoForks = "a full VM cannot be forked, since it has no agent to give a copy a new identity"

const (
	noContainers = "a full VM runs no containers"
	noAgent      = "a full VM has no agent to apply it; use cloud-init"

	// The least that a full VM gets when it asks for nothing, which common cloud images fit.
	fullVMMemory = gib
	fullVMDisk   = 10 * gib
	// A whole system has more code to translate, and its QEMU more devices and the overlay's tables.
	fullVMMMemory = 192 * mib

	leastFullVMMemory = 128 * mib
	leastFullVMDisk   = 16 * mib
	freeSATAPorts     = 4
)

var (
	boots     = map[string]bool{"": false, "containers": false, "disk": true}
	firmwares = map[string]podv1.DiskBoot_Firmware{"": podv1.DiskBoot_FIRMWARE_BIOS, "bios": podv1.DiskBoot_FIRMWARE_BIOS, "uefi": podv1.DiskBoot_FIRMWARE_UEFI}
	profiles  = map[string]podv1.DiskBoot_Profile{"": podv1.DiskBoot_PROFILE_LINUX, "linux": podv1.DiskBoot_PROFILE_LINUX, "windows": podv1.DiskBoot_PROFILE_WINDOWS}
	userName  = regexp.MustCompile(`^[A-Za-z0-9_][-A-Za-z0-9_.]{0,63}$`)
)

func word(pod *corev1.Pod, annotation string) string {
	return strings.ToLower(strings.TrimSpace(pod.Annotations[annotation]))
}

// DiskBoot returns nil for a pod that runs containers. Check says whether the annotations are valid.
func DiskBoot(pod *corev1.Pod) *podv1.DiskBoot {
	if !boots[word(pod, api.AnnotationBoot)] {
		return nil
	}
	boot := &podv1.DiskBoot{
		Firmware: firmwares[word(pod, api.AnnotationFirmware)], Profile: profiles[word(pod, api.AnnotationOSProfile)],
		SshUser: strings.TrimSpace(pod.Annotations[api.AnnotationSSHUser]),
	}
	if boot.SshUser == "" {
		if boot.SshUser = "root"; boot.Profile == podv1.DiskBoot_PROFILE_WINDOWS {
			boot.SshUser = "Admin" // Cloudbase-Init's
		}
	}
	return boot
}

// sizeFullVM gives the guest just what the pod states, since it uses no template and has no agent.
func sizeFullVM(pod *corev1.Pod, sizing Sizing, milliCPU int64, boot *podv1.DiskBoot) *podv1.Machine {
	amount := func(name corev1.ResourceName, fallback, least int64) int64 {
		return ceilDiv(max(demand(pod, name, fallback), least), mib) * mib
	}
	memory := amount(corev1.ResourceMemory, max(sizing.DefaultMemoryBytes, fullVMMemory), leastFullVMMemory)
	disk := amount(corev1.ResourceEphemeralStorage, max(sizing.DefaultDiskBytes, fullVMDisk), leastFullVMDisk)
	return &podv1.Machine{
		Vcpus: uint32(min(max(ceilDiv(milliCPU, 1000), 1), maxCPUs)), MemoryBytes: memory, DiskBytes: disk, DiskBoot: boot,
		Charge: &podv1.Resources{MilliCpu: milliCPU, MemoryBytes: memory + fullVMMMemory + ceilDiv(memory/vmmMemoryShare, mib)*mib, DiskBytes: disk, Pods: 1},
	}
}

func annotationPath(name string) *field.Path {
	return field.NewPath("metadata", "annotations").Key(name)
}

func checkChoice[T any](r *Refusal, pod *corev1.Pod, annotation string, choices map[string]T) {
	if _, known := choices[word(pod, annotation)]; !known {
		names := slices.Sorted(maps.Keys(choices))[1:]
		r.add(annotationPath(annotation), fmt.Sprintf("it must be %s, not %.64q", strings.Join(names, " or "), pod.Annotations[annotation]))
	}
}

func (r *Refusal) checkBoot(path *field.Path, pod *corev1.Pod) {
	checkChoice(r, pod, api.AnnotationBoot, boots)
	boot := DiskBoot(pod)
	if boot == nil {
		for _, annotation := range []string{api.AnnotationFirmware, api.AnnotationOSProfile, api.AnnotationSSHUser} {
			r.add(annotationPath(annotation), because(word(pod, annotation) != "", "it is only for a pod with "+api.AnnotationBoot+": disk"))
		}
		return
	}
	checkChoice(r, pod, api.AnnotationFirmware, firmwares)
	checkChoice(r, pod, api.AnnotationOSProfile, profiles)
	r.add(annotationPath(api.AnnotationSSHUser), because(!userName.MatchString(boot.SshUser), "it must be a user's name, in letters, digits, '-', '_' and '.'"))
	for _, annotation := range []string{api.AnnotationRestoreFrom, api.AnnotationSnapshotOnDelete} {
		r.add(annotationPath(annotation), because(word(pod, annotation) != "", NoForks))
	}

	spec := &pod.Spec
	r.add(path.Child("initContainers"), because(len(spec.InitContainers) > 0, noContainers))
	r.add(path.Child("hostAliases"), because(len(spec.HostAliases) > 0, noAgent))
	r.add(path.Child("dnsConfig", "options"), because(spec.DNSConfig != nil && len(spec.DNSConfig.Options) > 0, noAgent))
	r.add(path.Child("securityContext", "sysctls"), because(spec.SecurityContext != nil && len(spec.SecurityContext.Sysctls) > 0, noAgent))
	for i := range spec.Volumes {
		r.add(path.Child("volumes").Index(i), whyNotInFullVM(&spec.Volumes[i]))
	}
	if boot.Profile == podv1.DiskBoot_PROFILE_WINDOWS {
		r.atMost(path.Child("volumes"), int64(len(Claims(pod))), freeSATAPorts, "claims under the Windows profile")
	}
	for i := range spec.Containers {
		if path := path.Child("containers").Index(i); i == 0 {
			r.checkDiskContainer(path, &spec.Containers[i])
		} else {
			r.add(path, "a full VM has one container, which names its disk")
		}
	}
}

// isAutomaticToken reports whether a volume is the one that the API server adds unasked.
func isAutomaticToken(volume string) bool { return strings.HasPrefix(volume, tokenVolumePrefix) }

func whyNotInFullVM(volume *corev1.Volume) string {
	switch {
	case isAutomaticToken(volume.Name):
		return ""
	case volume.Name == api.CloudInitVolume:
	case !IsClaim(volume):
		return "a full VM takes only claims, as volumeDevices, and a volume named " + api.CloudInitVolume
	default:
		return because(volume.PersistentVolumeClaim != nil && volume.PersistentVolumeClaim.ReadOnly, "a full VM can write to all its disks")
	}
	return because(volume.Secret == nil && volume.ConfigMap == nil && volume.Projected == nil, "cloud-init's data must be a secret, a configMap or projected")
}

func (r *Refusal) checkDiskContainer(path *field.Path, container *corev1.Container) {
	if diskurl.Is(container.Image) {
		if _, err := diskurl.Parse(container.Image); err != nil {
			r.add(path.Child("image"), err.Error())
		}
	}
	security := ptr.Deref(container.SecurityContext, corev1.SecurityContext{})
	for _, asked := range []struct {
		field string
		set   bool
	}{
		{"command", len(container.Command) > 0}, {"args", len(container.Args) > 0}, {"workingDir", container.WorkingDir != ""},
		{"env", len(container.Env) > 0}, {"envFrom", len(container.EnvFrom) > 0}, {"lifecycle", container.Lifecycle != nil},
		{"securityContext.readOnlyRootFilesystem", ptr.Deref(security.ReadOnlyRootFilesystem, false)},
	} {
		r.add(path.Child(asked.field), because(asked.set, noAgent))
	}
	for i, mount := range container.VolumeMounts {
		r.add(path.Child("volumeMounts").Index(i), because(!isAutomaticToken(mount.Name), "a full VM has no agent to mount it; give it a Block claim in volumeDevices"))
	}
	r.checkOutsideProbe(path.Child("startupProbe"), container.StartupProbe)
	r.checkOutsideProbe(path.Child("readinessProbe"), container.ReadinessProbe)
	r.checkOutsideProbe(path.Child("livenessProbe"), container.LivenessProbe)
}

func (r *Refusal) checkOutsideProbe(path *field.Path, probe *corev1.Probe) {
	if probe == nil {
		return
	}
	const onlyItself = "a full VM is probed from its host, and only at its own address"
	r.add(path.Child("exec"), because(probe.Exec != nil, "a full VM has no agent to run it; probe a port"))
	r.add(path.Child("httpGet", "host"), because(probe.HTTPGet != nil && probe.HTTPGet.Host != "", onlyItself))
	r.add(path.Child("tcpSocket", "host"), because(probe.TCPSocket != nil && probe.TCPSocket.Host != "", onlyItself))
}
