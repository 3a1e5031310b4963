package fullvm

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/diskfs/go-diskfs/backend/file"
	"github.com/diskfs/go-diskfs/filesystem/iso9660"
	"golang.org/x/crypto/ssh"

	"github.com/vmpool/vmpool/api"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

// rootKeyHook runs at every boot, before sshd starts. As vendor data it leaves the user's data as it
// is, and unlike a cloud-config nothing in that can replace it.
const rootKeyHook = `#cloud-boothook
#!/bin/sh
umask 077
mkdir -p /root/.ssh
grep -qsxF '%[1]s' /root/.ssh/authorized_keys || printf '\n%%s\n' '%[1]s' >>/root/.ssh/authorized_keys
if command -v restorecon >/dev/null; then restorecon -R /root/.ssh; fi
`

const maxSeedFileBytes = 4 << 20

// seedFiles returns a pod's NoCloud data, by the names that cloud-init looks for.
func seedFiles(pod *podv1.Pod, key ssh.PublicKey) (map[string][]byte, error) {
	authorized := strings.TrimSpace(string(ssh.MarshalAuthorizedKey(key))) + " vmpool-exec"
	meta := struct {
		InstanceID string   `json:"instance-id"`
		Hostname   string   `json:"local-hostname"`
		Keys       []string `json:"public-keys,omitempty"`
	}{InstanceID: pod.Uid, Hostname: pod.Network.Hostname}
	files := map[string][]byte{"user-data": []byte("#cloud-config\n{}\n")}
	// cloud-init gives these keys to the image's default user, and bars root from using them.
	if pod.Machine.DiskBoot.SshUser != "root" {
		meta.Keys = []string{authorized}
	} else {
		files["vendor-data"] = fmt.Appendf(nil, rootKeyHook, authorized)
	}
	var err error
	if files["meta-data"], err = json.Marshal(meta); err != nil {
		return nil, err
	}
	for _, volume := range pod.Volumes {
		if volume.Name != api.CloudInitVolume {
			continue
		}
		if volume.GetFiles().GetKeepCurrent() {
			return nil, fmt.Errorf("the volume %s cannot be read", volume.Name)
		}
		for _, given := range volume.GetFiles().GetFiles() {
			switch {
			case given.Path != "user-data" && given.Path != "network-config":
				return nil, fmt.Errorf("the volume %s may have only user-data and network-config, and has %.64q: rename it, or pick keys with items", volume.Name, given.Path)
			case len(given.Content) > maxSeedFileBytes:
				return nil, fmt.Errorf("cloud-init's %s may have at most %dMi", given.Path, maxSeedFileBytes>>20)
			}
			// After the mark that Windows editors put first, cloud-init would not know the file's kind.
			files[given.Path] = bytes.TrimPrefix(given.Content, []byte("\ufeff"))
		}
	}
	return files, nil
}

// writeSeed makes the disc by whose label cloud-init finds its data.
func writeSeed(path string, files map[string][]byte) error {
	// Its name is that of a file in the making, which goes with the VM whatever happens here.
	staging, err := os.MkdirTemp(filepath.Dir(path), "."+filepath.Base(path)+".tmp")
	if err != nil {
		return err
	}
	defer os.RemoveAll(staging)
	for name, content := range files {
		if err := os.WriteFile(filepath.Join(staging, name), content, 0o600); err != nil {
			return err
		}
	}
	disc, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	defer disc.Close()
	const sectorBytes = 2048
	image, err := iso9660.Create(file.New(disc, false), 0, 0, sectorBytes, staging)
	if err != nil {
		return err
	}
	if err := image.Finalize(iso9660.FinalizeOptions{RockRidge: true, Joliet: true, VolumeIdentifier: "cidata"}); err != nil {
		return err
	}
	// Linux reads ahead of the last file, and takes the end of a short disc for an error.
	const padding = 128 * sectorBytes
	info, err := disc.Stat()
	if err != nil {
		return err
	}
	return errors.Join(disc.Truncate((info.Size()+padding)&^(sectorBytes-1)), disc.Sync())
}
