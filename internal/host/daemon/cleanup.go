package daemon

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/internal/host/config"
	"github.com/vmpool/vmpool/internal/host/keeper"
	"github.com/vmpool/vmpool/internal/host/records"
	"github.com/vmpool/vmpool/internal/host/worker"
	"github.com/vmpool/vmpool/internal/network"
	"github.com/vmpool/vmpool/internal/qemu"
)

// Cleanup ends every VM and the keeper, and removes the pool's network from the machine. Keys, images,
// snapshots and logs stay. The pods are recorded as finished, so that a later hostd runs none of them again.
func Cleanup(ctx context.Context, settings *config.Settings, logger *slog.Logger) error {
	if _, err := os.Stat(settings.StateDir); errors.Is(err, fs.ErrNotExist) {
		logger.Info("nothing to clean up", "state-dir", settings.StateDir)
		return nil
	}
	store, err := records.Open(settings.StateDir)
	if err != nil {
		return err
	}
	defer store.Close()
	// One failure must not keep the other steps from being tried.
	problems := []error{qemu.DestroyAll(ctx, settings.StateDir), keeper.Remove(ctx, keeperSite(settings))}
	pods, err := store.Pods()
	problems = append(problems, err)
	for _, pod := range pods {
		if pod.Damage != nil {
			logger.Warn("a pod's records cannot be used, so its files stay", "uid", pod.UID, "error", pod.Damage)
		} else if !worker.Freed(pod.Progress) {
			problems = append(problems, endPod(ctx, settings, store, pod, logger))
		}
	}
	return errors.Join(append(problems, network.Teardown(settings.Network))...)
}

func endPod(ctx context.Context, settings *config.Settings, store *records.Store, pod records.Pod, logger *slog.Logger) error {
	vms := settings.VMs
	vms.Logger = logger
	err := qemu.Destroy(ctx, vms, vmDir(settings.StateDir, pod.UID))
	if err == nil && worker.Awaited(pod) {
		// The pod may be running on its source, and must not be reported as ended.
		report := worker.Describe(pod.Desired, hostv1.VMState_VM_STATE_INCOMING, nil)
		err = store.PutProgress(pod.UID, records.Progress{Report: records.WireOf(report)})
	} else if err == nil {
		err = store.PutProgress(pod.UID, worker.Ended(pod.Desired, pod.Progress.Report.Message.GetStatus()))
	}
	if err != nil {
		return fmt.Errorf("end pod %s: %w", pod.UID, err)
	}
	logger.Info("pod ended", "pod", pod.Desired.Pod.Message.Namespace+"/"+pod.Desired.Pod.Message.Name)
	return nil
}
