package pool

import (
	"fmt"

	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/tools/record"

	"github.com/vmpool/vmpool/internal/pool/copies"
	"github.com/vmpool/vmpool/internal/pool/ledger"
	"github.com/vmpool/vmpool/internal/pool/pods"
	"github.com/vmpool/vmpool/internal/pool/sessions"
	"github.com/vmpool/vmpool/internal/pool/volumes"
)

func (r *replica) newVolumes(storage *volumes.Cache, books *ledger.Ledger, orders *sessions.Manager, keeper *copies.Keeper, recorder record.EventRecorder, registry prometheus.Registerer) *volumes.Controller {
	return volumes.New(volumes.Config{
		Pool: r.Pool, Client: r.clients.work, Cache: storage, Pods: r.pods, Ledger: books, Orders: orders, Copies: keeper,
		CopyInterval: r.VolumeCopyInterval, Orphan: func(id, host string) bool { return r.keepsOrphanDisk(id, host, recorder) },
		Recorder: recorder, Logger: r.Logger, Registerer: registry,
	})
}

// keepsOrphanDisk treats a disk without a volume as the orphan policy treats a VM without a pod.
func (r *replica) keepsOrphanDisk(id, host string, recorder record.EventRecorder) bool {
	warn := func(reason, format string) {
		message := fmt.Sprintf(format, "the disk of volume "+id+", which Kubernetes does not have")
		r.Logger.Warn(message, "host", host)
		if object, member := r.hosts.Get(host); member {
			recorder.Event(object, corev1.EventTypeWarning, reason, message)
		}
	}
	switch r.OrphanPolicy {
	case pods.DestroyOrphans:
		warn("OrphanDestroyed", "Deleting %s")
		return false
	case pods.AlertOnOrphans:
		warn("OrphanFound", `The host keeps %s. The orphan policy "destroy" deletes such disks`)
	}
	return true
}
