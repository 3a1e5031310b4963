package devcluster

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/vmpool/vmpool/internal/atomicfile"
	"github.com/vmpool/vmpool/internal/devcluster/certs"
	"github.com/vmpool/vmpool/internal/devcluster/sandbox"
	"github.com/vmpool/vmpool/internal/devcluster/supervisor"
)

// ErrNotRunning means that a directory holds no running cluster.
var ErrNotRunning = supervisor.ErrNotRunning

const stateVersion = 1

// What a cluster keeps in its directory, besides the supervisor's own.
const (
	stateFile      = "cluster.json"
	kubeconfigFile = "kubeconfig"
	clientsDir     = "bin"
	configDir      = "config"
	registryDir    = "registry"
	failpointsDir  = "failpoints"
)

// ownEntries are all that Down deletes. The state goes last, so an interrupted Down can be repeated.
var ownEntries = []string{
	supervisor.MachinesDir, supervisor.LogsDir, supervisor.RunDir, kubeconfigFile, clientsDir, configDir, registryDir, failpointsDir, stateFile,
}

// A Dir is the absolute path of a cluster's state.
type Dir string

// FindDir returns $VMPOOL_DEV_DIR, or else .dev in the checkout.
func FindDir(checkout string) (Dir, error) {
	if dir := os.Getenv("VMPOOL_DEV_DIR"); dir != "" {
		absolute, err := filepath.Abs(dir)
		return Dir(absolute), err
	}
	return Dir(filepath.Join(checkout, ".dev")), nil
}

func (d Dir) path(elements ...string) string {
	return filepath.Join(append([]string{string(d)}, elements...)...)
}

// Kubeconfig returns the path of the administrator's kubeconfig.
func (d Dir) Kubeconfig() string { return d.path(kubeconfigFile) }

// Clients returns the directory with kubectl and helm.
func (d Dir) Clients() string { return d.path(clientsDir) }

// ClientEnv returns the variables that point kubectl and helm at the cluster, and keep their caches in it.
func (d Dir) ClientEnv() []string {
	cache := d.config("client-cache")
	return []string{"KUBECONFIG=" + d.Kubeconfig(), "KUBECACHEDIR=" + cache, "HELM_CACHE_HOME=" + cache}
}

// Logs returns the directory with each service's output.
func (d Dir) Logs() string { return d.path(supervisor.LogsDir) }

// AuditLog returns the file in which Options.AuditLog has the API server write one JSON event a line.
func (d Dir) AuditLog() string { return supervisor.LogPath(string(d), ControlPlane, "audit") }

// CAFile returns the certificate of the CA that signs the API server's and the registry's.
func (d Dir) CAFile() string { return d.pair("ca").Cert() }

func (d Dir) config(name string) string { return d.path(configDir, name) }

func (d Dir) pair(name string) certs.Pair { return certs.Pair(d.config(name)) }

// state is what the commands have to know of a cluster, also after its supervisor has crashed.
type state struct {
	Version  int
	Options  Options
	Checkout string
	// Programs are paths, by name.
	Programs map[string]string
	// NodeFiles holds the unpacked packages that a stock kubelet needs.
	NodeFiles string
	Shared    []string
	Cgroup    sandbox.Cgroup
	// APIServer and Registry are loopback addresses, chosen by the supervisor.
	APIServer, Registry string
	// Ready is set once `up` has succeeded.
	Ready bool
	// Made counts the machines ever made, by role, so that no name or address is used twice.
	Made map[Role]int
	// Readdressed counts the addresses that went to machines that had one already.
	Readdressed int
}

func (d Dir) load() (*state, error) {
	content, err := os.ReadFile(d.path(stateFile))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, ErrNotRunning
	} else if err != nil {
		return nil, err
	}
	var header struct{ Version int }
	if err := json.Unmarshal(content, &header); err != nil {
		return nil, fmt.Errorf("read %s: %w", d.path(stateFile), err)
	}
	if header.Version != stateVersion {
		return nil, fmt.Errorf("%s has version %d, and this devcluster knows version %d: use the one that made it", d.path(stateFile), header.Version, stateVersion)
	}
	loaded := new(state)
	if err := json.Unmarshal(content, loaded); err != nil {
		return nil, fmt.Errorf("read %s: %w", d.path(stateFile), err)
	}
	return loaded, nil
}

func (d Dir) save(s *state) error {
	content, err := json.MarshalIndent(s, "", "  ")
	if err != nil {
		return err
	}
	return atomicfile.Write(d.path(stateFile), content, 0o644)
}

// CheckUp says why the directory holds no cluster that finished starting. Any user may call it.
func (d Dir) CheckUp() error {
	loaded, err := d.load()
	if err == nil && !loaded.Ready {
		return ErrNotRunning
	}
	return err
}

// lock keeps other commands from changing the state until the result is closed.
func (d Dir) lock() (*os.File, error) {
	dir, err := os.Open(string(d))
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(dir.Fd()), unix.LOCK_EX); err != nil {
		return nil, errors.Join(err, dir.Close())
	}
	return dir, nil
}

// update changes the stored state under the lock.
func (d Dir) update(change func(*state) error) error {
	lock, err := d.lock()
	if err != nil {
		return err
	}
	defer lock.Close()
	current, err := d.load()
	if err != nil {
		return err
	}
	if err := change(current); err != nil {
		return err
	}
	return d.save(current)
}
