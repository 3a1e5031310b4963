//go:build integration

package qemu_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/vmpool/vmpool/internal/qemu"
	"github.com/vmpool/vmpool/internal/qemu/confine"
	"github.com/vmpool/vmpool/internal/qemu/qemutest"
	"github.com/vmpool/vmpool/internal/qemu/qmp"
)

func TestQEMUIsConfined(t *testing.T) {
	t.Parallel()
	dir, neighbourDir := t.TempDir(), t.TempDir()
	vm := qemutest.Start(t, qemu.Spec{Dir: dir})
	qemutest.Start(t, qemu.Spec{Dir: neighbourDir})
	r := record(t, dir)
	assert.NotEqual(t, r.UID, record(t, neighbourDir).UID)

	status := procFile(t, vm.PID(), "status")
	ids := strings.Repeat(fmt.Sprintf("\t%d", r.UID), 4) + "\n"
	for _, line := range []string{"Uid:" + ids, "Gid:" + ids, "CapPrm:\t0000000000000000\n", "NoNewPrivs:\t1\n", "Seccomp:\t2\n"} {
		assert.Contains(t, status, line)
	}
	assert.Regexp(t, `Groups:\s*\n`, status)
	session, err := unix.Getsid(vm.PID())
	require.NoError(t, err)
	assert.Equal(t, vm.PID(), session)
	for _, namespace := range []string{"ns/net", "ns/ipc"} {
		assert.NotEqual(t, procLink(t, os.Getpid(), namespace), procLink(t, vm.PID(), namespace))
	}
	for _, cgroup := range r.Cgroups {
		members, err := os.ReadFile(cgroup + "/cgroup.procs")
		require.NoError(t, err)
		assert.Equal(t, fmt.Sprintln(vm.PID()), string(members))
	}

	// Every library is the bundle's, so the machine needs none of QEMU's.
	for line := range strings.Lines(procFile(t, vm.PID(), "maps")) {
		if strings.Contains(line, ".so") {
			assert.Contains(t, line, " /bundle/lib/")
		}
	}
	fds, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", vm.PID()))
	require.NoError(t, err)
	for _, fd := range fds {
		if target, err := os.Readlink(fmt.Sprintf("/proc/%d/fd/%s", vm.PID(), fd.Name())); err == nil {
			assert.Regexp(t, `^(socket:|anon_inode:|/memfd:qemu|/bundle/|/dev/|`+dir+`/disk.ext4$|.*/memory$)`, target)
		}
	}
	open := qmp.Arguments{"driver": "file", "node-name": "other", "filename": neighbourDir + "/disk.ext4", "read-only": true}
	assert.ErrorContains(t, vm.Monitor(t.Context(), "blockdev-add", open, nil), "No such file or directory")
}

const daemonVariable = "VMPOOL_TEST_DAEMON"

func TestMain(m *testing.M) {
	if config := os.Getenv(daemonVariable); config != "" {
		fmt.Fprintln(os.Stderr, daemon(config))
		os.Exit(1)
	}
	m.Run()
}

// daemon plays hostd in a container: once told to, it starts a VM, and then waits to be killed.
func daemon(encoded string) error {
	var config qemu.Config
	if err := json.Unmarshal([]byte(encoded), &config); err != nil {
		return err
	}
	if _, err := io.ReadAll(os.Stdin); err != nil {
		return err
	}
	// As in a container, the node's cgroups are out of sight.
	if err := unix.Mount("none", "/sys/fs/cgroup", "tmpfs", 0, ""); err != nil {
		return err
	}
	launcher, err := qemu.NewLauncher(context.Background(), config)
	if err != nil {
		return err
	}
	if _, err := launcher.Start(context.Background(), qemu.Spec{ID: "vm", Dir: config.StateDir + "/vm", Machine: qemutest.Machine()}); err != nil {
		return err
	}
	fmt.Print("started")
	os.Stdout.Close()
	time.Sleep(patience)
	return errors.New("nobody ended the daemon")
}

func TestAVMOutlivesItsDaemonsContainer(t *testing.T) {
	t.Parallel()
	config := ownState(t)
	config.Contained = true
	encoded, err := json.Marshal(config)
	require.NoError(t, err)
	var stderr strings.Builder
	container := exec.Command(os.Args[0])
	container.Env, container.Stderr = append(os.Environ(), daemonVariable+"="+string(encoded)), &stderr
	container.SysProcAttr = &syscall.SysProcAttr{Unshareflags: unix.CLONE_NEWNS | unix.CLONE_NEWCGROUP, Setpgid: true}
	begin, err := container.StdinPipe()
	require.NoError(t, err)
	stdout, err := container.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, container.Start())

	node, err := confine.OpenNode(false)
	require.NoError(t, err)
	cgroups, err := confine.OpenCgroups(node, qemutest.CgroupParent)
	require.NoError(t, err)
	name := fmt.Sprint("container-", container.Process.Pid)
	err = cgroups.Create(name, confine.Limits{MilliCPU: 2000, MilliCPUShare: 1000, MemoryBytes: 1 << 30, Tasks: 1000}, container.Process.Pid)
	begin.Close()
	// This read would never end if QEMU had inherited the pipe, nor would Wait.
	answer, readErr := io.ReadAll(stdout)
	assert.NoError(t, errors.Join(err, readErr, unix.Kill(-container.Process.Pid, unix.SIGKILL)))
	_ = container.Wait()
	// Only an empty cgroup can be removed.
	require.NoError(t, node.RemoveCgroups(t.Context(), cgroups.Dirs(name)))
	require.Equal(t, "started", string(answer), stderr.String())

	vm, err := qemutest.Launcher(t).Attach(t.Context(), config.StateDir+"/vm")
	require.NoError(t, err)
	defer vm.Detach()
	qemutest.Prepare(t, vm, "test")
	for _, namespace := range []string{"ns/mnt", "ns/cgroup"} {
		assert.Equal(t, procLink(t, os.Getpid(), namespace), procLink(t, vm.PID(), namespace))
	}
}

// The guest's kernel has only cgroup v2, whatever this machine has.
func TestCgroupV2InAGuest(t *testing.T) {
	t.Parallel()
	root := t.TempDir()
	build := exec.Command("go", "test", "-c", "-tags=integration", "-ldflags=-s -w", "-o", filepath.Join(root, "confine.test"), "./confine")
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	out, err := build.CombinedOutput()
	require.NoError(t, err, "%s", out)

	session := runShell(t, qemutest.Start(t, qemu.Spec{}), busyboxDisk(t, root))
	// As systemd does, this leaves no process in the root, whose children then can have controllers.
	output := shell(t, session, `cd /sys/fs/cgroup; mkdir service
		for pid in $(cat cgroup.procs); do echo $pid >service/cgroup.procs 2>/dev/null || true; done
		/confine.test -test.v -test.run Cgroup`)
	for _, want := range []string{"unified hierarchy: true", "--- PASS: TestCgroupCapsCPU", "--- PASS: TestCgroupCapsMemory"} {
		assert.Contains(t, output, want)
	}
}
