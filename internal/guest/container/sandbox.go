package container

import (
	"fmt"
	"maps"
	"os"
	"os/signal"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/guest/spawn"
	"github.com/vmpool/vmpool/internal/guest/system"
)

// PausePath is the name under which the agent runs as PID 1 of a shared PID namespace.
const PausePath = "/pause"

// EnsureSandbox sets up what the pod's containers share. It is cheap when nothing has changed.
func (r *Runtime) EnsureSandbox(pod *podv1.Pod) error {
	for path, content := range map[string]string{
		hostsFile:    pod.GetNetwork().GetHostsFile(),
		hostnameFile: pod.GetNetwork().GetHostname() + "\n",
		resolverFile: resolverText(pod.GetNetwork().GetResolver()),
	} {
		// In place, since containers have the file mounted, and only on change, since they may edit it.
		if last, ok := r.written[path]; !ok || last != content {
			if err := os.WriteFile(path, []byte(content), 0o644); err != nil {
				return err
			}
			r.written[path] = content
		}
	}
	for _, key := range slices.Sorted(maps.Keys(pod.Sysctls)) {
		if _, ok := r.written[key]; !ok {
			if err := system.SetSysctl(key, pod.Sysctls[key]); err != nil {
				return err
			}
			r.written[key] = pod.Sysctls[key]
		}
	}
	return nil
}

func resolverText(resolver *podv1.Resolver) string {
	var text strings.Builder
	if searches := resolver.GetSearches(); len(searches) > 0 {
		fmt.Fprintln(&text, "search", strings.Join(searches, " "))
	}
	for _, server := range resolver.GetNameservers() {
		fmt.Fprintln(&text, "nameserver", server)
	}
	if options := resolver.GetOptions(); len(options) > 0 {
		fmt.Fprintln(&text, "options", strings.Join(options, " "))
	}
	return text.String()
}

// pidNamespaceOwner returns the process whose PID namespace a container joins, or nil.
func (r *Runtime) pidNamespaceOwner(spec Spec) (*spawn.Process, error) {
	if spec.Target != nil {
		return spec.Target.process, nil
	}
	if !spec.Pod.ShareProcessNamespace {
		return nil, nil
	}
	if r.pause != nil {
		select {
		case <-r.pause.Done():
		default:
			return r.pause, nil
		}
	}
	if err := r.startPause(); err != nil {
		return nil, fmt.Errorf("start the pod's PID namespace: %w", err)
	}
	// Every container would die with this process.
	return r.pause, system.WriteSetting(fmt.Sprintf("/proc/%d/oom_score_adj", r.pause.PID()), "-998")
}

// startPause gives the process an empty root, because containers can look into it through /proc.
func (r *Runtime) startPause() error {
	const nobody = 65535
	r.attempts++
	group, err := r.Cgroup.NewChild(fmt.Sprintf("pause.%d", r.attempts), nil, false)
	if err != nil {
		return err
	}
	into, err := group.Open()
	if err != nil {
		return err
	}
	defer into.Close()
	var mounts binds
	defer mounts.close()
	if err := mounts.addPath(system.AgentPath, bind{target: PausePath, readOnly: true}); err != nil {
		return err
	}
	pause := &config{dir: "/", user: &podv1.User{Uid: nobody, Gid: nobody, Groups: []uint32{nobody}}, noNewPrivileges: true}
	return spawn.OnThread(func() error {
		if err := enterRoot("tmpfs", "mode=755,size=4k"); err != nil {
			return err
		}
		if err := mounts.attach(); err != nil {
			return err
		}
		process, pipes, err := r.launch(pause, &spawn.Program{}, launch{argv: []string{PausePath}, namespaces: unix.CLONE_NEWPID, cgroup: into})
		if err != nil {
			return err
		}
		pipes.close()
		r.pause = process
		return process.ExecError
	})
}

// Pause is the life of that process: it lets the kernel reap orphans, and no signal ends it.
func Pause() {
	signal.Ignore()
	for {
		_ = unix.Pause()
	}
}
