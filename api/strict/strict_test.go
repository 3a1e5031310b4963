package strict_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/api/strict"
)

func newer[M proto.Message](message M) M {
	message.ProtoReflect().SetUnknown(protowire.AppendVarint(protowire.AppendTag(nil, 999, protowire.VarintType), 1))
	return message
}

func TestCheck(t *testing.T) {
	for want, message := range map[string]proto.Message{
		"vmpool.pod.v1.Pod#999":              newer(&podv1.Pod{}),
		"vmpool.pod.v1.Security#999":         &podv1.Pod{Containers: []*podv1.Container{{}, {Security: newer(&podv1.Security{})}, {}}},
		"vmpool.pod.v1.EmptyDir#999":         &podv1.Volume{Source: &podv1.Volume_EmptyDir{EmptyDir: newer(&podv1.EmptyDir{})}},
		"vmpool.guest.v1.ContainerImage#999": &guestv1.Sync{Images: map[string]*guestv1.ContainerImage{"a": {}, "b": newer(&guestv1.ContainerImage{}), "c": {}}},
		"vmpool.pod.v1.ContainerKind#77":     &podv1.Pod{Containers: []*podv1.Container{{Kind: 77}}},
	} {
		assert.EqualError(t, strict.Check(message), "it does not know "+want)
	}
	assert.NoError(t, strict.Check((*podv1.Pod)(nil)))
	assert.NoError(t, strict.Check(&podv1.Pod{
		Sysctls:    map[string]string{"a": "b"},
		Containers: []*podv1.Container{nil, {Kind: podv1.ContainerKind_CONTAINER_KIND_INIT, Args: []string{"x"}}},
	}))
}

func TestName(t *testing.T) {
	for text, want := range map[string]string{
		"it does not know vmpool.pod.v1.Container#21: upgrade": "it does not know vmpool.pod.v1.Container.tty: upgrade",
		"vmpool.pod.v1.ContainerKind#4":                        "vmpool.pod.v1.CONTAINER_KIND_EPHEMERAL",
		"vmpool.pod.v1.Container#999":                          "vmpool.pod.v1.Container#999",
		"vmpool.pod.v1.ContainerKind#999":                      "vmpool.pod.v1.ContainerKind#999",
		"vmpool.nothing#1 vmpool.pod.v1.Pod.uid#1":             "vmpool.nothing#1 vmpool.pod.v1.Pod.uid#1",
	} {
		assert.Equal(t, want, strict.Name(text))
	}
}
