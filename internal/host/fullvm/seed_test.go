package fullvm

import (
	"bytes"
	"encoding/json"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/crypto/ssh"

	"github.com/vmpool/vmpool/api"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

func v1Notes(t *testing.T) *notes {
	content, err := os.ReadFile("testdata/v1/notes.json")
	require.NoError(t, err)
	own, err := parseNotes(content)
	require.NoError(t, err)
	return own
}

func TestNotesOfVersion1OpenWholeAndOthersAreRefused(t *testing.T) {
	assert.Equal(t, &notes{1, bytes.Repeat([]byte{1}, 32), "sha256-ee.ext4", "debian:12", "docker.io/library/debian:12", "docker.io/library/debian@sha256:ff"}, v1Notes(t))
	for cause, edit := range map[string]func(*notes){
		"has version 2, and this hostd reads only 1": func(n *notes) { n.Version = 2 },
		"is damaged": func(n *notes) { n.File = "../keys" },
	} {
		own := v1Notes(t)
		edit(own)
		content, err := json.Marshal(own)
		require.NoError(t, err)
		_, err = parseNotes(content)
		assert.ErrorContains(t, err, cause)
	}
}

func TestTheSeedHasTheUsersDataAndThePodsKey(t *testing.T) {
	signer, err := v1Notes(t).signer()
	require.NoError(t, err)
	key := strings.TrimSpace(string(ssh.MarshalAuthorizedKey(signer.PublicKey())))
	pod, given := testPod(), &podv1.File{Path: "user-data", Content: []byte("\ufeff#cloud-config\r\n")}
	pod.Volumes = []*podv1.Volume{{Name: api.CloudInitVolume, Source: &podv1.Volume_Files{Files: &podv1.Files{Files: []*podv1.File{given}}}}}

	files, err := seedFiles(pod, signer.PublicKey())
	require.NoError(t, err)
	assert.Equal(t, "#cloud-config\r\n", string(files["user-data"]))
	assert.JSONEq(t, `{"instance-id": "uid-1", "local-hostname": "web"}`, string(files["meta-data"]))
	assert.Contains(t, string(files["vendor-data"]), key)

	pod.Machine.DiskBoot.SshUser = "debian"
	files, err = seedFiles(pod, signer.PublicKey())
	require.NoError(t, err)
	assert.Contains(t, string(files["meta-data"]), key)
	assert.NotContains(t, files, "vendor-data")

	given.Path = "userdata"
	_, err = seedFiles(pod, signer.PublicKey())
	assert.ErrorContains(t, err, `and has "userdata"`)
}

func TestEachWordOfACommandStaysOneWord(t *testing.T) {
	words := []string{"", "a b", "$HOME", "`id`", "it's", "*", "\n", `\`, "~"}
	line, err := commandLine(append([]string{"printf", "[%s]"}, words...), podv1.DiskBoot_PROFILE_LINUX)
	require.NoError(t, err)
	output, err := exec.Command("sh", "-c", line).Output()
	require.NoError(t, err)
	assert.Equal(t, "["+strings.Join(words, "][")+"]", string(output))

	line, err = commandLine([]string{`C:\tools\a.exe`, "", "a & b", `C:\Program Files\`}, podv1.DiskBoot_PROFILE_WINDOWS)
	require.NoError(t, err)
	assert.Equal(t, `C:\tools\a.exe "" "a & b" "C:\Program Files\\"`, line)
	_, err = commandLine([]string{"echo", "%PATH%"}, podv1.DiskBoot_PROFILE_WINDOWS)
	assert.ErrorContains(t, err, "cmd.exe cannot be given")
}
