package host

import (
	"google.golang.org/protobuf/proto"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/host/records"
)

// Freed lets go of a finished pod's volumes, and takes its secrets off the disk. Its record stays for
// as long as its logs do.
func (o observer) Freed(uid string) {
	o.releaseVolumes(uid)
	defer o.orders.lock(uid)()
	p := o.pod(uid)
	if p == nil {
		return
	}
	desired := p.worker.Desired()
	desired.Pod = records.WireOf(withoutSecrets(desired.Pod.Message))
	if err := o.records.PutDesired(uid, desired); err != nil {
		o.logger.Error("cannot remove a finished pod's secrets from its record", "uid", uid, "error", err)
	}
}

// withoutSecrets leaves out all that a Secret or a token can have gone into.
func withoutSecrets(pod *podv1.Pod) *podv1.Pod {
	pod = proto.CloneOf(pod)
	for _, container := range pod.Containers {
		container.Env, container.Command, container.Args = nil, nil, nil
		container.StartupProbe, container.LivenessProbe, container.ReadinessProbe = nil, nil, nil
		if container.Image != nil {
			container.Image.Credentials = nil
		}
	}
	for _, volume := range pod.Volumes {
		if files := volume.GetFiles(); files != nil {
			files.Files = nil
		}
	}
	return pod
}
