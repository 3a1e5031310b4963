package supervisor

import (
	"testing"

	"github.com/stretchr/testify/assert"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

func TestValidate(t *testing.T) {
	pod := func(names ...string) *podv1.Pod {
		made := &podv1.Pod{}
		for _, name := range names {
			made.Containers = append(made.Containers, &podv1.Container{Name: name})
		}
		return made
	}
	assert.NoError(t, validate(pod("a-1", "b"), pod("a-1")))
	assert.ErrorContains(t, validate(nil, nil), "no containers")
	assert.ErrorContains(t, validate(pod("a", "a"), nil), "used twice")
	assert.ErrorContains(t, validate(pod("a"), pod("a", "b")), "taken out")
	for _, name := range []string{"", "..", "a/b", "a,upperdir=x"} {
		assert.ErrorContains(t, validate(pod(name), nil), "not a DNS label")
		withVolume := pod("a")
		withVolume.Volumes = []*podv1.Volume{{Name: name}}
		assert.ErrorContains(t, validate(withVolume, nil), "not a DNS label")
	}
}

func TestValidateFork(t *testing.T) {
	debugger := &podv1.Container{Name: "debug", Kind: podv1.ContainerKind_CONTAINER_KIND_EPHEMERAL, Mounts: []*podv1.Mount{{Volume: "v"}}}
	original := &podv1.Pod{Uid: "1", Containers: []*podv1.Container{{Name: "a"}, debugger}}
	_, err := validateFork(&podv1.Pod{Uid: "2", Containers: []*podv1.Container{{Name: "a"}}}, original)
	assert.NoError(t, err)
	_, err = validateFork(&podv1.Pod{Uid: "2", Containers: []*podv1.Container{{Name: "b"}}}, original)
	assert.ErrorContains(t, err, `it has the containers ["b"], and not ["a"]`)
	_, err = validateFork(nil, original)
	assert.ErrorContains(t, err, "no containers")
}
