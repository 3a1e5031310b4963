package pool

import (
	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/record"

	"github.com/vmpool/vmpool/internal/pool/autoscale"
	"github.com/vmpool/vmpool/internal/pool/fit"
	"github.com/vmpool/vmpool/internal/pool/ledger"
)

func (r *replica) newAutoscaler(books *ledger.Ledger, waiting func() []fit.Waiter, makingGap func(types.UID) bool, recorder record.EventRecorder, registry prometheus.Registerer) *autoscale.Controller {
	return autoscale.New(autoscale.Config{
		Settings: r.Autoscale, Pool: r.Pool, ObserveOnly: r.ObserveOnly, SnapshotCopies: r.Snapshots.Copies,
		Client: r.clients.work, Scalable: autoscale.NewScalable(r.Autoscale, r.clients.objects, r.clients.work.Discovery().RESTClient()),
		Hosts: r.clients.hosts, Informer: r.hosts, Nodes: r.nodes, Pods: r.pods, Ledger: books,
		Request: r.requester().Request, Waiting: waiting, MakingGap: makingGap,
		Recorder: recorder, Logger: r.Logger.With("loop", "autoscale"), Registerer: registry,
	})
}
