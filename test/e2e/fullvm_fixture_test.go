//go:build e2e

package e2e

import (
	"context"
	"crypto/sha256"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/google/go-containerregistry/pkg/v1/types"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/internal/devcluster"
	"github.com/vmpool/vmpool/internal/image/imagetest"
	"github.com/vmpool/vmpool/test/e2e/debiandisk"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

var buildDebianDisk = sync.OnceValues(func() (string, error) { return debiandisk.Build(context.Background()) })

func pushDebianDisk(e *harness.Env) string {
	path, err := buildDebianDisk()
	require.NoError(e.T, err)
	disk, err := os.ReadFile(path)
	require.NoError(e.T, err)
	return pushDisk(e, "debian", disk)
}

// pushDisk returns the name of a containerDisk.
func pushDisk(e *harness.Env, repository string, disk []byte) string {
	layer := imagetest.Zstd(e.T, imagetest.Tar(e.T, imagetest.File("disk/"+repository+".img", string(disk))))
	reference := devcluster.Registry + "/disks/" + repository + ":1"
	require.NoError(e.T, e.Push(e.T.Context(), reference, imagetest.Image(e.T, v1.Config{}, layer)))
	return reference
}

// serveDisk returns a disk's URL and its checksum. The registry serves it as any web server would.
func serveDisk(e *harness.Env, disk []byte) (url, checksum string) {
	repository, err := name.NewRepository(e.PushAddress()+"/disks/files", name.Insecure)
	require.NoError(e.T, err)
	require.NoError(e.T, remote.WriteLayer(repository, static.NewLayer(disk, types.OCIUncompressedLayer), remote.WithContext(e.T.Context())))
	checksum = fmt.Sprintf("sha256:%x", sha256.Sum256(disk))
	return "https://" + devcluster.Registry + "/v2/disks/files/blobs/" + checksum, checksum
}

// bootSector returns a raw disk whose whole system writes a line to the serial port. It then powers
// off, or else halts, deaf to the power button.
func bootSector(line string, powerOff bool) []byte {
	const textAt = 0x40
	code := []byte{
		0xfa, 0xfc, 0x31, 0xc0, 0x8e, 0xd8, // cli; cld; xor ax, ax; mov ds, ax
		0xbe, textAt, 0x7c, 0xba, 0xf8, 0x03, // mov si, text; mov dx, COM1
		0xac, 0x84, 0xc0, 0x74, 0x03, 0xee, 0xeb, 0xf8, // next: lodsb; test al, al; jz done; out dx, al; jmp next
	}
	if powerOff {
		code = append(code, 0xba, 0x04, 0x06, 0xb8, 0x00, 0x20, 0xef) // mov dx, PM1a_CNT; mov ax, SLP_EN; out dx, ax
	}
	disk := make([]byte, 1<<20)
	copy(disk, slices.Concat(code, []byte{0xf4, 0xeb, 0xfd})) // hlt, for ever
	copy(disk[textAt:], "\r\n"+line+"\r\n")
	copy(disk[510:], "\x55\xaa")
	return disk
}

// fullVM returns a pod that boots an image, with further annotations as NAME=VALUE.
func fullVM(podName, image, memory, disk string, annotations ...string) *corev1.Pod {
	pod := harness.Pod(podName, "")
	pod.Labels, pod.Annotations = map[string]string{"app": podName}, map[string]string{api.AnnotationBoot: "disk"}
	for _, annotation := range annotations {
		key, value, _ := strings.Cut(annotation, "=")
		pod.Annotations[key] = value
	}
	container := &pod.Spec.Containers[0]
	container.Image, container.Command = image, nil
	container.Resources.Limits = corev1.ResourceList{corev1.ResourceMemory: resource.MustParse(memory), corev1.ResourceEphemeralStorage: resource.MustParse(disk)}
	return pod
}

// awaitContainerWaiting returns once a pod's container waits with a message that has this text.
func awaitContainerWaiting(e *harness.Env, podName, text string) {
	e.T.Helper()
	e.WaitPod(podName, "to wait with "+text, func(pod *corev1.Pod) bool {
		return slices.ContainsFunc(pod.Status.ContainerStatuses, func(status corev1.ContainerStatus) bool {
			return status.State.Waiting != nil && strings.Contains(status.State.Waiting.Message, text)
		})
	})
}
