package podspec

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
)

// tokenVolumePrefix starts the name, random from there on, of the volume that the API server adds
// for the service account's token.
const tokenVolumePrefix = "kube-api-access-"

// Digests returns a digest of each field that a pod's running processes embody, and that a fork
// must therefore share, by the field's path. A field that is not set has no entry.
func Digests(pod *corev1.Pod) map[string]string {
	digests := map[string]string{}
	add := func(path string, value any) {
		encoded, _ := json.Marshal(value) // API types always encode.
		if !slices.Contains([]string{"null", "{}", "[]", `""`, "false"}, string(encoded)) {
			sum := sha256.Sum256(encoded)
			digests[path] = hex.EncodeToString(sum[:16])
		}
	}
	add("spec.securityContext", pod.Spec.SecurityContext)
	add("spec.shareProcessNamespace", pod.Spec.ShareProcessNamespace)
	add("spec.resources", pod.Spec.Resources)
	for _, volume := range pod.Spec.Volumes {
		// The other kinds are files, which a fork gets anew from its own sources.
		add("spec.volumes["+volumeName(volume.Name)+"]", map[string]any{"emptyDir": volume.EmptyDir})
	}
	for _, claim := range Claims(pod) {
		add("spec.volumes["+claim.Volume+"]"+claimSuffix, true)
	}
	for list, containers := range map[string][]corev1.Container{"spec.initContainers": pod.Spec.InitContainers, "spec.containers": pod.Spec.Containers} {
		for i := range containers {
			container := &containers[i]
			path := list + "[" + container.Name + "]"
			add(path, true)
			for name, value := range sharedFields(pod, container) {
				add(path+"."+name, value)
			}
		}
	}
	return digests
}

func sharedFields(pod *corev1.Pod, container *corev1.Container) map[string]any {
	mounts := map[string]corev1.VolumeMount{}
	for _, mount := range container.VolumeMounts {
		mount.Name = volumeName(mount.Name)
		mounts[mount.MountPath] = mount
	}
	return map[string]any{
		"image": container.Image, "command": container.Command, "args": container.Args, "workingDir": container.WorkingDir,
		"env": container.Env, "envFrom": container.EnvFrom, "volumeMounts": mounts, "resources": Resources(pod, container),
		"securityContext": container.SecurityContext, "restartPolicy": container.RestartPolicy, "lifecycle": container.Lifecycle,
		"startupProbe": container.StartupProbe, "livenessProbe": container.LivenessProbe, "readinessProbe": container.ReadinessProbe,
		"stdin": container.Stdin, "stdinOnce": container.StdinOnce, "tty": container.TTY,
	}
}

func volumeName(name string) string {
	if isAutomaticToken(name) {
		return tokenVolumePrefix + "*"
	}
	return name
}

// CheckFork names each field in which a pod differs from the one that had the saved Digests.
func CheckFork(pod *corev1.Pod, saved map[string]string) error {
	if err := checkNoClaim(saved); err != nil {
		return err
	}
	own, all := Digests(pod), map[string]string{}
	maps.Copy(all, own)
	maps.Copy(all, saved)
	var differences []string
	var last string
	for _, path := range slices.Sorted(maps.Keys(all)) {
		// The fields of a container that one side lacks go without saying.
		if own[path] == saved[path] || last != "" && strings.HasPrefix(path, last+".") {
			continue
		}
		last = path
		switch {
		case saved[path] == "":
			differences = append(differences, path+" is set, but was not in the saved pod")
		case own[path] == "":
			differences = append(differences, path+" is missing, but was set in the saved pod")
		default:
			differences = append(differences, path+" differs from the saved pod's")
		}
	}
	if hidden := len(differences) - maxProblemsShown; hidden > 0 {
		differences = append(differences[:maxProblemsShown], fmt.Sprintf("and %d more", hidden))
	}
	if len(differences) > 0 {
		return fmt.Errorf("the spec does not match: %s", strings.Join(differences, "; "))
	}
	return nil
}
