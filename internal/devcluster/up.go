package devcluster

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/vmpool/vmpool/internal/debs"
	"github.com/vmpool/vmpool/internal/devcluster/certs"
	"github.com/vmpool/vmpool/internal/devcluster/dockerregistry"
	"github.com/vmpool/vmpool/internal/devcluster/images"
	"github.com/vmpool/vmpool/internal/devcluster/programs"
	"github.com/vmpool/vmpool/internal/devcluster/sandbox"
	"github.com/vmpool/vmpool/internal/devcluster/supervisor"
)

// Up fetches what it lacks, starts a cluster from the programs built in checkout, and returns when
// pods can run. If it fails, no process is left, but the logs are.
func Up(ctx context.Context, dir Dir, checkout string, options Options, progress io.Writer) error {
	if err := options.Validate(); err != nil {
		return err
	}
	if err := os.MkdirAll(string(dir), 0o755); err != nil {
		return err
	}
	lock, err := dir.lock()
	if err != nil {
		return err
	}
	defer lock.Close()
	if running, err := clearOut(dir, options); err != nil || running {
		if running {
			fmt.Fprintln(progress, "The dev cluster is already up")
		}
		return err
	}
	planned, err := plan(ctx, dir, checkout, options, progress)
	if err != nil {
		return err
	}
	if err := dir.save(planned); err != nil {
		return err
	}
	if err := start(ctx, dir, planned, progress); err != nil {
		return errors.Join(fmt.Errorf("%w\nThe logs stay in %s until the next up or down", err, dir.Logs()), halt(dir, planned))
	}
	return nil
}

// clearOut removes what an earlier cluster left in dir, unless it still runs.
func clearOut(dir Dir, options Options) (running bool, err error) {
	earlier, err := dir.load()
	if errors.Is(err, ErrNotRunning) {
		for _, entry := range ownEntries {
			if _, err := os.Lstat(dir.path(entry)); err == nil {
				return false, fmt.Errorf("%s is not a dev cluster's, and would be overwritten: set VMPOOL_DEV_DIR to another directory", dir.path(entry))
			}
		}
		return false, nil
	} else if err != nil {
		return false, err
	}
	if _, err := supervisor.PID(string(dir)); err != nil || !earlier.Ready {
		return false, erase(dir, earlier)
	}
	if fmt.Sprint(earlier.Options) != fmt.Sprint(options) {
		return false, fmt.Errorf("a dev cluster with other options is running in %s: run `devcluster down` first, or set VMPOOL_DEV_DIR for a second one", dir)
	}
	return true, nil
}

// plan finds everything that the cluster will run.
func plan(ctx context.Context, dir Dir, checkout string, options Options, progress io.Writer) (*state, error) {
	cache, err := debs.CacheDir()
	if err != nil {
		return nil, err
	}
	planned := &state{Version: stateVersion, Options: options, Checkout: checkout, Made: map[Role]int{RoleControlPlane: 1}}
	built, err := findBuilt(checkout, options)
	if err != nil {
		return nil, err
	}
	wanted := []programs.Program{programs.Etcd, programs.APIServer, programs.ControllerManager, programs.Scheduler, programs.Kubectl, programs.Helm}
	if options.hasNodes() {
		wanted = append(wanted, programs.Kubelet, programs.KubeProxy, programs.CoreDNS)
	}
	if planned.Programs, err = (programs.Finder{CacheDir: cache, Progress: progress}).Find(ctx, wanted...); err != nil {
		return nil, err
	}
	maps.Copy(planned.Programs, built)
	if len(options.Pools) > 0 {
		if planned.Programs["docker-registry"], err = dockerregistry.Find(ctx); err != nil {
			return nil, err
		}
	}
	if options.hasNodes() {
		if err := findNodePrograms(ctx, planned); err != nil {
			return nil, err
		}
	}
	planned.Shared = []string{string(dir), checkout, cache}
	for _, path := range planned.Programs {
		planned.Shared = append(planned.Shared, filepath.Dir(path))
	}
	slices.Sort(planned.Shared)
	planned.Shared = slices.Compact(planned.Shared)
	planned.Cgroup, err = sandbox.NewCgroup(fmt.Sprintf("vmpool-dev-%.6x", sha256.Sum256([]byte(dir))))
	return planned, err
}

// findBuilt returns those of our own programs that the cluster needs.
func findBuilt(checkout string, options Options) (map[string]string, error) {
	var needed []string
	if len(options.Pools) > 0 {
		needed = append(needed, "bin/pool")
	}
	if options.Hosts > 0 || options.hasNodes() && len(options.Pools) > 0 {
		needed = append(needed, "bin/hostd", "lib/vmpool/bundle")
	}
	if options.Helm {
		needed = append(needed, "bin/vmpool-build")
	}
	for _, path := range needed {
		if _, err := os.Stat(filepath.Join(checkout, path)); err != nil {
			return nil, fmt.Errorf("%w: run `make build`", err)
		}
	}
	built := map[string]string{}
	for _, name := range []string{"pool", "hostd", "vmpool-build"} {
		built[name] = filepath.Join(checkout, "bin", name)
	}
	return built, nil
}

func start(ctx context.Context, dir Dir, planned *state, progress io.Writer) error {
	if err := errors.Join(writeCertificates(dir), installClients(dir, planned)); err != nil {
		return err
	}
	if err := supervisor.Spawn(string(dir), supervisorName, string(dir)); err != nil {
		return err
	}
	if err := writeAdminKubeconfig(dir); err != nil {
		return err
	}
	c, err := Open(dir, progress)
	if err != nil {
		return err
	}
	defer c.Close()
	for _, step := range []func(context.Context) error{
		c.startControlPlane, c.pushBaseImages, c.startSnapshotRegistry, c.startRealNode, c.startPools, c.awaitControlPlane,
	} {
		if err := step(ctx); err != nil {
			return err
		}
	}
	c.state.Ready = true
	return dir.save(c.state)
}

// installClients puts kubectl, its plugin and helm where the user who called sudo can reach them.
func installClients(dir Dir, planned *state) error {
	if err := os.MkdirAll(dir.Clients(), 0o755); err != nil {
		return err
	}
	for _, name := range []string{"kubectl", "helm"} {
		link := os.Symlink
		if os.Getenv("SUDO_UID") != "" {
			link = copyProgram
		}
		if err := link(planned.Programs[name], filepath.Join(dir.Clients(), name)); err != nil {
			return err
		}
	}
	// The checkout is the user's own, and links follow each new build.
	for _, plugin := range []string{"bin/kubectl-vmpool", "deploy/kubectl/kubectl_complete-vmpool"} {
		if err := os.Symlink(filepath.Join(planned.Checkout, plugin), filepath.Join(dir.Clients(), filepath.Base(plugin))); err != nil {
			return err
		}
	}
	return nil
}

func copyProgram(from, to string) error {
	content, err := os.ReadFile(from)
	if err != nil {
		return err
	}
	return os.WriteFile(to, content, 0o755)
}

func writeAdminKubeconfig(dir Dir) error {
	current, err := dir.load()
	if err != nil {
		return err
	}
	if err := dir.writeKubeconfig(dir.Kubeconfig(), current.APIServer, certs.Identity{User: "admin", Groups: []string{"system:masters"}}); err != nil {
		return err
	}
	if uid, err := strconv.Atoi(os.Getenv("SUDO_UID")); err == nil {
		return os.Chown(dir.Kubeconfig(), uid, -1)
	}
	return nil
}

func (c *Cluster) pushBaseImages(ctx context.Context) error {
	busybox, err := images.Busybox(ctx)
	if err != nil {
		return err
	}
	pause, err := images.Pause(busybox)
	if err != nil {
		return err
	}
	return errors.Join(c.Push(ctx, BusyboxImage, busybox), c.Push(ctx, pauseImage, pause))
}

// client runs kubectl or helm as the administrator, and returns what it prints.
func (c *Cluster) client(ctx context.Context, program string, stdin io.Reader, args ...string) ([]byte, error) {
	cmd := exec.CommandContext(ctx, c.state.Programs[program], args...)
	cmd.Env = append(os.Environ(), c.Dir.ClientEnv()...)
	var stderr strings.Builder
	cmd.Stdin, cmd.Stderr = stdin, &stderr
	output, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("%s %s: %w\n%s", program, args[0], err, &stderr)
	}
	return output, nil
}
