// Package confine starts a program as a user of its own, in an empty root and in cgroups of its own,
// so that it holds nothing of its parent's and can reach nothing but the files it is handed.
package confine

import (
	"errors"
	"fmt"
	"os"
	"runtime"

	"golang.org/x/sys/unix"

	"github.com/vmpool/vmpool/internal/qemu/process"
)

// Node is the mount and cgroup namespaces in which programs are to live.
type Node struct {
	pid        int
	namespaces []*os.File // Empty when they are this process's own.
}

// OpenNode returns this process's namespaces or, if it is contained, those of its nearest ancestor
// outside the container: a container runtime's shim, or systemd.
func OpenNode(contained bool) (*Node, error) {
	node := &Node{pid: os.Getpid()}
	if !contained {
		return node, nil
	}
	var err error
	if node.pid, err = ancestorOutside(); err != nil {
		return nil, err
	}
	for _, kind := range []string{"cgroup", "mnt"} {
		namespace, err := os.Open(fmt.Sprintf("/proc/%d/ns/%s", node.pid, kind))
		if err != nil {
			node.Close()
			return nil, fmt.Errorf("open the node's namespaces (the container must be privileged): %w", err)
		}
		node.namespaces = append(node.namespaces, namespace)
	}
	return node, nil
}

func ancestorOutside() (int, error) {
	own, err := os.Readlink("/proc/self/ns/mnt")
	if err != nil {
		return 0, err
	}
	for pid := os.Getppid(); pid != 0; {
		theirs, err := os.Readlink(fmt.Sprintf("/proc/%d/ns/mnt", pid))
		if err != nil {
			return 0, fmt.Errorf("look for the node's namespaces (the container must be privileged): %w", err)
		}
		if theirs != own || pid == 1 {
			return pid, nil
		}
		if pid, err = process.Parent(pid); err != nil {
			return 0, err
		}
	}
	return 0, errors.New("the node's processes are not visible, so VMs would die with this container: set hostPID")
}

// Close lets go of the namespaces.
func (n *Node) Close() {
	for _, namespace := range n.namespaces {
		namespace.Close()
	}
}

// enter runs work on a thread in the node's namespaces. The thread ends with it, so work may
// change it further.
func (n *Node) enter(work func() error) error {
	return OnDisposableThread(func() error {
		if err := unix.Unshare(unix.CLONE_FS); err != nil {
			return os.NewSyscallError("unshare", err)
		}
		for _, namespace := range n.namespaces {
			if err := unix.Setns(int(namespace.Fd()), 0); err != nil {
				return fmt.Errorf("enter %s: %w", namespace.Name(), err)
			}
		}
		return work()
	})
}

// OnDisposableThread runs work on a thread that nothing else will ever run on.
func OnDisposableThread(work func() error) error {
	result := make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() != os.Getpid() {
			result <- work()
			return
		}
		// The main thread cannot end, and /proc/self shows its namespaces. Holding it here sends
		// the work to another.
		defer runtime.UnlockOSThread()
		result <- OnDisposableThread(work)
	}()
	return <-result
}
