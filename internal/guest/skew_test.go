package guest

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

func TestOnlyWhatAnUnknownFieldConcernsIsHeld(t *testing.T) {
	newer := func(message proto.Message) {
		message.ProtoReflect().SetUnknown(protowire.AppendVarint(protowire.AppendTag(nil, 999, protowire.VarintType), 1))
	}
	pod := &podv1.Pod{Network: &podv1.Network{}, Containers: []*podv1.Container{{Name: "a"}, {Name: "b", Security: &podv1.Security{}}}}
	assert.Empty(t, holdUnknown(pod))
	assert.Empty(t, holdUnknown(nil))

	newer(pod.Containers[1].Security)
	assert.Contains(t, holdUnknown(pod), "vmpool.pod.v1.Security#999")
	assert.Empty(t, pod.Containers[0].ConfigError)
	assert.Contains(t, pod.Containers[1].ConfigError, "is too old for this: it does not know vmpool.pod.v1.Security#999")

	newer(pod.Network)
	assert.Contains(t, holdUnknown(pod), "vmpool.pod.v1.Network#999")
	assert.Contains(t, pod.Containers[0].ConfigError, "vmpool.pod.v1.Network#999")
}
