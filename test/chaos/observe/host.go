package observe

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/vmpool/vmpool/internal/ctxtime"
	"github.com/vmpool/vmpool/internal/devcluster"
	"github.com/vmpool/vmpool/test/chaos/history"
)

// followHost records a host's beats and VMs until it loses power.
func (o *Observer) followHost(ctx context.Context, host string) {
	proc, err := o.Cluster.Path(ctx, host, "/proc")
	if err != nil {
		return // It is off again.
	}
	taps, err := o.listen(ctx, host, proc)
	if err != nil {
		if _, off := os.Stat(proc); off == nil && ctx.Err() == nil {
			o.Log.Fail(fmt.Errorf("listen on %s: %w", host, err))
		}
		return
	}
	var reading sync.WaitGroup
	reading.Go(taps.record)
	defer reading.Wait()
	defer taps.close()

	var last []history.VM
	for on := true; on && ctx.Err() == nil; ctxtime.Sleep(ctx, sampleEvery) {
		_, off := os.Stat(proc)
		on = off == nil
		if vms := sample(proc); !slices.Equal(vms, last) {
			last = vms
			o.Log.Add(history.Entry{Sample: &history.Sample{At: o.Log.Now(), Host: host, VMs: vms}})
		}
	}
}

// A qemu is the process of a pod's VM.
type qemu struct {
	history.VM
	dir string
	// tapFD is the number of its network device's descriptor.
	tapFD string
}

var qemuArguments = regexp.MustCompile(`(?s)\x00-m\x00(\d+)M\x00.*\x00tap,[^\x00]*fd=(\d+)`)

func qemus(proc string) (all []qemu) {
	dirs, _ := filepath.Glob(filepath.Join(proc, "[0-9]*")) // The pattern is well formed.
	for _, dir := range dirs {
		vm, _ := devcluster.VMAt(dir)
		if vm.Pod == "" {
			continue
		}
		arguments, _ := os.ReadFile(filepath.Join(dir, "cmdline")) // A process that is ending has none.
		if match := qemuArguments.FindStringSubmatch(string(arguments)); match != nil {
			memory, _ := strconv.ParseInt(match[1], 10, 64)
			all = append(all, qemu{history.VM{Pod: string(vm.Pod), MemoryMiB: memory}, dir, match[2]})
		}
	}
	return all
}

// sample returns VMs that all existed at one moment: each is looked at again once all are listed.
func sample(proc string) (vms []history.VM) {
	for _, process := range qemus(proc) {
		stat, _ := os.ReadFile(filepath.Join(process.dir, "stat"))
		if arguments, _ := os.ReadFile(filepath.Join(process.dir, "cmdline")); len(arguments) > 0 {
			process.Stopped = bytes.Contains(stat, []byte(") T "))
			vms = append(vms, process.VM)
		}
	}
	return vms
}

func (q qemu) hasTap(name string) bool {
	info, _ := os.ReadFile(filepath.Join(q.dir, "fdinfo", q.tapFD))
	return strings.Contains(string(info), "iff:\t"+name+"\n")
}
