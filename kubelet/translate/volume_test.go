package translate

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const mountsV = `containers: [{name: main, volumeMounts: [{name: v, mountPath: /v}]}]`

func TestVolumes(t *testing.T) {
	for source, want := range map[string]string{
		`emptyDir: {medium: Memory, sizeLimit: 1Ki}`: `empty_dir {in_memory: true size_limit_bytes: 1024}`,
		`configMap: {name: settings}`: `files {files {path: "COLOUR" content: "red" mode: 0644}
			files {path: "SIZE" content: "9" mode: 0644} files {path: "blob" content: "\xff" mode: 0644}}`,
		`secret: {secretName: keys, defaultMode: 256, optional: true,
			items: [{key: PASSWORD, path: ./a//b}, {key: PASSWORD, path: c, mode: 0}, {key: absent, path: d}]}`: `files {
			files {path: "a/b" content: "pw" mode: 0400} files {path: "c" content: "pw"}}`,
		`configMap: {name: absent, optional: true}`: `files {}`,
		`downwardAPI: {items: [{path: l, fieldRef: {fieldPath: metadata.labels}}, {path: a, fieldRef: {fieldPath: metadata.annotations}},
			{path: r, resourceFieldRef: {containerName: main, resource: limits.cpu}}]}`: `files {
			files {path: "a" content: 'note="a \\"b\\"\\n"' mode: 0644}
			files {path: "l" content: 'app="web"\ntier="front"' mode: 0644} files {path: "r" content: "2" mode: 0644}}`,
		`projected: {sources: [{configMap: {name: settings, items: [{key: SIZE, path: t}]}},
			{serviceAccountToken: {path: t, audience: vault, expirationSeconds: 600}}]}`: `files {files {path: "t" content: "vault/10m0s" mode: 0644}}`,
	} {
		result := describe(t, mountsV+`, volumes: [{name: v, `+source+`}]`)
		require.False(t, result.Held, source)
		assertProto(t, `name: "v" `+want, result.Pod.Volumes[0])
	}
}

func TestAVolumeThatCannotBeFilledHoldsThePod(t *testing.T) {
	for source, want := range map[string]string{
		`configMap: {name: absent}`:                                                         `configmap "absent" not found`,
		`secret: {secretName: absent}`:                                                      `secret "absent" not found`,
		`secret: {secretName: unreadable, optional: true}`:                                  "no answer",
		`configMap: {name: settings, items: [{key: k, path: p}]}`:                           "configmap references non-existent config key: k",
		`secret: {secretName: keys, items: [{key: k, path: p}]}`:                            "references non-existent secret key: k",
		`hostPath: {path: /}`:                                                               "the pool has no driver for this kind of volume",
		`secret: {secretName: keys, items: [{key: RAW, path: a}, {key: RAW, path: a/b/c}]}`: `"a" is both a file and a directory`,
	} {
		volumes := `volumes: [{name: v, ` + source + `}]`
		result := describe(t, mountsV+", "+volumes)
		assert.True(t, result.Held, source)
		assert.True(t, result.Pod.Volumes[0].GetFiles().KeepCurrent)
		assert.Equal(t, "FailedMount", result.Warnings[0].Reason)
		assert.Equal(t, `MountVolume.SetUp failed for volume "v" : `+want, result.Warnings[0].Message)

		assert.False(t, describe(t, `containers: [{}], `+volumes).Held, "nothing mounts it")
	}
}

func TestATokenIsPrivateWhereItsReaderIsKnown(t *testing.T) {
	for spec, want := range map[string]string{
		`securityContext: {}`:             `mode: 0644`,
		`securityContext: {runAsUser: 7}`: `mode: 0600 owner: 7`,
		`securityContext: {fsGroup: 8}`:   `mode: 0600`,
		`securityContext: {runAsUser: 7}, initContainers: [{securityContext: {runAsUser: 0}}]`: `mode: 0644`,
	} {
		out := describe(t, spec+", "+mountsV+`, volumes: [{name: v, projected: {sources: [{serviceAccountToken: {path: t}}]}}]`).Pod
		assertProto(t, `path: "t" content: "/1h0m0s" `+want, out.Volumes[0].GetFiles().Files[0])
	}
}

func TestMounts(t *testing.T) {
	mounts := describe(t, `containers: [{env: [{name: A, value: a}], volumeMounts: [
		{name: v, mountPath: relative/, subPathExpr: $(A)/b, mountPropagation: Bidirectional},
		{name: v, mountPath: /r, subPath: $(A), readOnly: true, recursiveReadOnly: IfPossible}]}]`).Pod.Containers[0].Mounts
	assertProto(t, `volume: "v" path: "/relative" sub_path: "a/b" propagation: PROPAGATION_BIDIRECTIONAL`, mounts[0])
	assertProto(t, `volume: "v" path: "/r" sub_path: "$(A)" read_only: true recursive_read_only: true`, mounts[1])
}
