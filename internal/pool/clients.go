package pool

import (
	"log/slog"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/vmpool/vmpool/internal/pool/apilink"
	"github.com/vmpool/vmpool/internal/pool/election"
	"github.com/vmpool/vmpool/internal/pool/vmhosts"
	"github.com/vmpool/vmpool/internal/pool/vmsnapshots"
	"github.com/vmpool/vmpool/internal/version"
)

// clients are kept apart so that no kind of work can use up another's rate limit.
type clients struct {
	// work is for pods and everything else that comes in bursts.
	work kubernetes.Interface
	// heartbeat is for the election and the Node.
	heartbeat kubernetes.Interface
	events    kubernetes.Interface
	// review is for the kubelet API's checks of its callers.
	review    kubernetes.Interface
	hosts     vmhosts.Client
	snapshots vmsnapshots.Client
	// objects is for the autoscaler's target, which can be of any kind.
	objects dynamic.Interface
	dialer  *apilink.Dialer
}

func newClients(base *rest.Config, log *slog.Logger) (c clients, err error) {
	c.dialer = &apilink.Dialer{}
	if base, err = apilink.Resilient(base, c.dialer, log); err != nil {
		return clients{}, err
	}
	limited := func(perSecond int) *rest.Config {
		config := rest.CopyConfig(base)
		config.QPS, config.Burst = float32(perSecond), 2*perSecond
		config.UserAgent = "vmpool/" + version.Version
		config.ContentType = runtime.ContentTypeProtobuf
		config.Wrap(election.GuardWrites)
		return config
	}
	for client, perSecond := range map[*kubernetes.Interface]int{&c.work: 1000, &c.heartbeat: 50, &c.events: 200, &c.review: 100} {
		if *client, err = kubernetes.NewForConfig(limited(perSecond)); err != nil {
			return clients{}, err
		}
	}
	if c.snapshots, err = vmsnapshots.NewClient(limited(200)); err != nil {
		return clients{}, err
	}
	if c.objects, err = dynamic.NewForConfig(limited(50)); err != nil {
		return clients{}, err
	}
	c.hosts, err = vmhosts.NewClient(limited(200))
	return c, err
}
