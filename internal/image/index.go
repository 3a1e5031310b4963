package image

import (
	"cmp"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"slices"
	"time"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/atomicfile"
)

const (
	indexVersion = 1
	// maxGrants bounds the credentials remembered for one image, since short-lived ones pile up.
	maxGrants = 64
)

// index is all that the store knows. A published index never changes: the store edits a clone.
type index struct {
	Version int `json:"version"`
	// Salt keys the fingerprints of credentials.
	Salt string `json:"salt"`
	// Tags gives the image ID that a tagged name had when it was last resolved.
	Tags map[string]string `json:"tags"`
	// Images is keyed by ID. The ID includes the repository, because that is what access is granted to.
	Images map[string]imageRecord `json:"images"`
	// Disks is keyed by digest. Images with the same files share one.
	Disks map[string]diskRecord `json:"disks"`
	// Pins gives the disks that each owner holds.
	Pins map[string][]string `json:"pins"`
}

type imageRecord struct {
	Disk   string    `json:"disk"`
	Config runConfig `json:"config"`
	// Public says that the image was served without credentials.
	Public bool `json:"public,omitempty"`
	// Grants are fingerprints of the credentials that the registry accepted, oldest first.
	Grants []string `json:"grants,omitempty"`
}

type runConfig struct {
	Entrypoint []string `json:"entrypoint,omitempty"`
	Command    []string `json:"command,omitempty"`
	Env        []string `json:"env,omitempty"`
	User       string   `json:"user,omitempty"`
	WorkingDir string   `json:"workingDir,omitempty"`
	StopSignal string   `json:"stopSignal,omitempty"`
	Volumes    []string `json:"volumes,omitempty"`
}

type diskRecord struct {
	Size     int64     `json:"size"`
	LastUsed time.Time `json:"lastUsed"`
}

func loadIndex(path string) (*index, error) {
	loaded := &index{Version: indexVersion, Salt: rand.Text()}
	content, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return loaded.clone(), nil
	}
	if err != nil {
		return nil, err
	}
	var head struct{ Version int }
	if err = json.Unmarshal(content, &head); err == nil {
		if head.Version != indexVersion {
			return nil, fmt.Errorf("%s has version %d, and this program reads version %d", path, head.Version, indexVersion)
		}
		err = json.Unmarshal(content, loaded)
	}
	if err != nil {
		return nil, fmt.Errorf("%s is damaged (drain the host, then remove the file to start with an empty cache): %w", path, err)
	}
	return loaded.clone(), nil
}

func (x *index) save(path string) error {
	content, err := json.Marshal(x)
	if err != nil {
		return err
	}
	return atomicfile.Write(path, content, 0o600)
}

// clone copies the maps. The slices in them are shared, so an edit replaces them whole.
func (x *index) clone() *index {
	return &index{x.Version, x.Salt, cloneMap(x.Tags), cloneMap(x.Images), cloneMap(x.Disks), cloneMap(x.Pins)}
}

func cloneMap[V any](from map[string]V) map[string]V {
	to := make(map[string]V, len(from))
	maps.Copy(to, from)
	return to
}

// fingerprint identifies a credential without revealing it.
func (x *index) fingerprint(credential *podv1.RegistryCredential) string {
	mac := hmac.New(sha256.New, []byte(x.Salt))
	_, _ = fmt.Fprintf(mac, "%q%q%q%q",
		credential.GetUsername(), credential.GetPassword(), credential.GetIdentityToken(), credential.GetRegistryToken())
	return hex.EncodeToString(mac.Sum(nil))
}

// idOf returns the ID that a name stands for. Any name but a known tag stands for itself.
func (x *index) idOf(name string) string { return cmp.Or(x.Tags[name], name) }

// find returns the ID of a cached image that the holder of these credentials may use.
func (x *index) find(name string, credentials []*podv1.RegistryCredential) (id string, found bool) {
	id = x.idOf(name)
	record := x.Images[id]
	return id, record.Public || slices.ContainsFunc(credentials, func(credential *podv1.RegistryCredential) bool {
		return slices.Contains(record.Grants, x.fingerprint(credential))
	})
}

// grant notes that a credential, or none if it is nil, gave access to an image by this name.
func (x *index) grant(name, id string, credential *podv1.RegistryCredential) {
	if name != id {
		x.Tags[name] = id
	}
	record := x.Images[id]
	if credential == nil {
		record.Public, record.Grants = true, nil
	} else if fingerprint := x.fingerprint(credential); !record.Public && !slices.Contains(record.Grants, fingerprint) {
		kept := record.Grants[max(0, len(record.Grants)-maxGrants+1):]
		record.Grants = slices.Concat(kept, []string{fingerprint})
	}
	x.Images[id] = record
}

func (x *index) touch(disk string, now time.Time) {
	if record, found := x.Disks[disk]; found {
		record.LastUsed = now
		x.Disks[disk] = record
	}
}

func (x *index) pinned() map[string]bool {
	pinned := map[string]bool{}
	for _, disks := range x.Pins {
		for _, disk := range disks {
			pinned[disk] = true
		}
	}
	return pinned
}

func (x *index) size() (bytes int64) {
	for _, disk := range x.Disks {
		bytes += disk.Size
	}
	return bytes
}

// forget drops a disk with its images and their tags.
func (x *index) forget(disk string) {
	delete(x.Disks, disk)
	maps.DeleteFunc(x.Images, func(_ string, record imageRecord) bool { return record.Disk == disk })
	maps.DeleteFunc(x.Tags, func(_, id string) bool { return x.Images[id].Disk == "" })
}
