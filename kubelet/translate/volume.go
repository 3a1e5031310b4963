package translate

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/vmpool/vmpool/api"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/kubelet/podspec"
)

const (
	reasonFailedMount   = "FailedMount"
	defaultTokenSeconds = 3600
)

// volumes leaves out those that no container mounts, whose sources need not exist.
func (t *translator) volumes() []*podv1.Volume {
	mounted := map[string]bool{api.CloudInitVolume: t.bootsFromDisk()}
	for _, container := range t.allContainers() {
		for _, mount := range container.VolumeMounts {
			mounted[mount.Name] = true
		}
	}
	var out []*podv1.Volume
	for _, volume := range t.pod.Spec.Volumes {
		if mounted[volume.Name] && !podspec.IsClaim(&volume) {
			out = append(out, t.volume(&volume))
		}
	}
	return append(out, t.claims()...)
}

func (t *translator) volume(in *corev1.Volume) *podv1.Volume {
	if dir := in.EmptyDir; dir != nil {
		return &podv1.Volume{Name: in.Name, Source: &podv1.Volume_EmptyDir{EmptyDir: &podv1.EmptyDir{
			InMemory:       dir.Medium == corev1.StorageMediumMemory,
			SizeLimitBytes: podspec.Bytes(dir.SizeLimit),
		}}}
	}
	files, err := t.project(asProjection(in))
	if err != nil {
		t.hold(reasonFailedMount, fmt.Sprintf("MountVolume.SetUp failed for volume %q : %v", in.Name, err))
		return &podv1.Volume{Name: in.Name, Source: keepCurrent()}
	}
	return &podv1.Volume{Name: in.Name, Source: &podv1.Volume_Files{Files: &podv1.Files{Files: files}}}
}

func keepCurrent() *podv1.Volume_Files {
	return &podv1.Volume_Files{Files: &podv1.Files{KeepCurrent: true}}
}

// asProjection restates every volume of files as the projected volume that means the same.
func asProjection(volume *corev1.Volume) *corev1.ProjectedVolumeSource {
	var source corev1.VolumeProjection
	var mode *int32
	switch {
	case volume.Projected != nil:
		return volume.Projected
	case volume.ConfigMap != nil:
		in := volume.ConfigMap
		source.ConfigMap = &corev1.ConfigMapProjection{LocalObjectReference: in.LocalObjectReference, Items: in.Items, Optional: in.Optional}
		mode = in.DefaultMode
	case volume.Secret != nil:
		in := volume.Secret
		source.Secret = &corev1.SecretProjection{LocalObjectReference: corev1.LocalObjectReference{Name: in.SecretName}, Items: in.Items, Optional: in.Optional}
		mode = in.DefaultMode
	case volume.DownwardAPI != nil:
		source.DownwardAPI = &corev1.DownwardAPIProjection{Items: volume.DownwardAPI.Items}
		mode = volume.DownwardAPI.DefaultMode
	default:
		return nil
	}
	return &corev1.ProjectedVolumeSource{Sources: []corev1.VolumeProjection{source}, DefaultMode: mode}
}

// fileSet collects a volume's files. Of two with one path, the later wins.
type fileSet struct {
	defaultMode int32
	byPath      map[string]*podv1.File
	budget      *budget
}

func (s *fileSet) add(name string, content []byte, mode *int32) *podv1.File {
	file := &podv1.File{Path: path.Clean(name), Content: content, Mode: uint32(ptr.Deref(mode, s.defaultMode))}
	if s.budget.afford(entryBytes + len(name) + len(content)) {
		s.byPath[file.Path] = file
	}
	return file
}

// addKeys adds the listed keys, or all if none is listed. It returns a required key that is missing.
func (s *fileSet) addKeys(data map[string][]byte, items []corev1.KeyToPath, optional *bool) (missing string) {
	if len(items) == 0 {
		for key, content := range data {
			s.add(key, content, nil)
		}
	}
	for _, item := range items {
		if content, ok := data[item.Key]; ok {
			s.add(item.Path, content, item.Mode)
		} else if !ptr.Deref(optional, false) {
			return item.Key
		}
	}
	return ""
}

func (t *translator) project(volume *corev1.ProjectedVolumeSource) ([]*podv1.File, error) {
	if volume == nil {
		return nil, errors.New("the pool has no driver for this kind of volume")
	}
	set := &fileSet{ptr.Deref(volume.DefaultMode, corev1.ProjectedVolumeSourceDefaultMode), map[string]*podv1.File{}, &t.budget}
	for _, source := range volume.Sources {
		var err error
		switch {
		case t.budget.exhausted():
		case source.ConfigMap != nil:
			err = t.projectConfigMap(set, source.ConfigMap)
		case source.Secret != nil:
			err = t.projectSecret(set, source.Secret)
		case source.DownwardAPI != nil:
			err = t.projectDownward(set, source.DownwardAPI)
		case source.ServiceAccountToken != nil:
			err = t.projectToken(set, source.ServiceAccountToken)
		}
		if err != nil {
			return nil, err
		}
	}
	var files []*podv1.File
	for _, name := range slices.Sorted(maps.Keys(set.byPath)) {
		for dir := path.Dir(name); dir != "." && dir != "/"; dir = path.Dir(dir) {
			if set.byPath[dir] != nil {
				return nil, fmt.Errorf("%q is both a file and a directory", dir)
			}
		}
		files = append(files, set.byPath[name])
	}
	return files, nil
}

func (t *translator) projectConfigMap(set *fileSet, source *corev1.ConfigMapProjection) error {
	configMap, err := t.configMap(source.Name, source.Optional)
	if err != nil {
		return err
	}
	data := map[string][]byte{}
	maps.Copy(data, configMap.BinaryData)
	for key, text := range configMap.Data {
		data[key] = []byte(text)
	}
	if missing := set.addKeys(data, source.Items, source.Optional); missing != "" {
		return fmt.Errorf("configmap references non-existent config key: %s", missing)
	}
	return nil
}

func (t *translator) projectSecret(set *fileSet, source *corev1.SecretProjection) error {
	secret, err := t.secret(source.Name, source.Optional)
	if err != nil {
		return err
	}
	if missing := set.addKeys(secret.Data, source.Items, source.Optional); missing != "" {
		return fmt.Errorf("references non-existent secret key: %s", missing)
	}
	return nil
}

func (t *translator) projectDownward(set *fileSet, source *corev1.DownwardAPIProjection) error {
	for _, item := range source.Items {
		var value string
		var err error
		if item.FieldRef != nil {
			value, err = t.field(item.FieldRef.FieldPath)
		} else if item.ResourceFieldRef != nil {
			value, err = t.resourceField(nil, item.ResourceFieldRef)
		}
		if err != nil {
			return err
		}
		set.add(item.Path, []byte(value), item.Mode)
	}
	return nil
}

func (t *translator) projectToken(set *fileSet, source *corev1.ServiceAccountTokenProjection) error {
	lifetime := time.Duration(ptr.Deref(source.ExpirationSeconds, defaultTokenSeconds)) * time.Second
	token, err := t.sources.Token(source.Audience, lifetime)
	if err != nil {
		return fmt.Errorf("failed to fetch token: %w", err)
	}
	file := set.add(source.Path, []byte(token), nil)
	// A token is private wherever the pod says who will read it.
	security := ptr.Deref(t.pod.Spec.SecurityContext, corev1.PodSecurityContext{})
	if file.Owner = t.soleUser(security.RunAsUser); file.Owner != nil || security.FSGroup != nil {
		file.Mode = 0o600
	}
	return nil
}

// soleUser returns the user that all init and regular containers name, if there is one.
func (t *translator) soleUser(podUser *int64) *uint32 {
	var sole *int64
	for _, container := range slices.Concat(t.pod.Spec.InitContainers, t.pod.Spec.Containers) {
		user := cmp.Or(ptr.Deref(container.SecurityContext, corev1.SecurityContext{}).RunAsUser, podUser)
		if user == nil || sole != nil && *sole != *user {
			return nil
		}
		sole = user
	}
	return id(sole)
}
