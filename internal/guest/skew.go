package guest

import (
	"cmp"
	"context"
	"fmt"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/api/strict"
	"github.com/vmpool/vmpool/internal/guestlink"
	"github.com/vmpool/vmpool/internal/version"
)

// An agent lasts as long as its VM, and so meets the descriptions of later releases. To refuse one
// would keep fresh tokens and the stop from a running pod. So the agent takes it, but starts no
// container whose settings it knows only in part.

// holdUnknown gives each such container a configuration error, and returns the first.
func holdUnknown(pod *podv1.Pod) (complaint string) {
	if strict.Check(pod) == nil {
		return ""
	}
	containers := pod.Containers
	pod.Containers = nil
	ofPod := strict.Check(pod)
	pod.Containers = containers
	for _, container := range containers {
		if err := cmp.Or(ofPod, strict.Check(container)); err != nil {
			container.ConfigError = tooOld(err)
			complaint = cmp.Or(complaint, container.ConfigError)
		}
	}
	return complaint
}

func tooOld(cause error) string {
	return fmt.Sprintf("the VM's agent, version %s, is too old for this: %v. A new pod gets a new agent", version.Version, cause)
}

// complain warns once of each complaint, since a container that runs already would not show it. It needs a.mu.
func (a *agent) complain(complaint string) {
	if complaint != "" && complaint != a.complaint {
		a.Warn("AgentTooOld", "A part of the pod's description has no effect, and no container that it concerns is started: "+complaint)
	}
	a.complaint = complaint
}

// Stream refuses an exec or the like with an option that the agent would not honour.
func (a *agent) Stream(ctx context.Context, target *podv1.StreamTarget, input <-chan *podv1.StreamInput, send func(*podv1.StreamOutput) error) (int32, error) {
	if err := strict.Check(target); err != nil {
		return 0, guestlink.Errorf(guestv1.Error_CODE_UNIMPLEMENTED, "%s", tooOld(err))
	}
	return a.Supervisor.Stream(ctx, target, input, send)
}
