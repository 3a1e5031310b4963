package autoscale

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/api/v1alpha1"
)

type stage int

const (
	staying stage = iota
	// draining can still be called off.
	draining
	// removing has a drained host, and lowers the replicas if they are still what it recorded.
	removing
	// removed waits for the machine to go.
	removed
)

// leaving is how far a host's removal has come. It is kept on the VMHost, so that a new leader
// goes on from there and never lowers the replicas twice for one host.
type leaving struct {
	stage stage
	// from is the number of replicas that includes the host, while it is removing.
	from int
}

const removingPrefix = "removing-from-"

// leavingOf takes any text that it does not know for a drain, as the drain itself does.
func leavingOf(host *v1alpha1.VMHost) leaving {
	value := host.Annotations[api.AnnotationScaleIn]
	digits, isRemoving := strings.CutPrefix(value, removingPrefix)
	from, err := strconv.Atoi(digits)
	switch {
	case value == "":
		return leaving{}
	case value == "removed":
		return leaving{stage: removed}
	case isRemoving && err == nil && from > 0:
		return leaving{removing, from}
	}
	return leaving{stage: draining}
}

func (l leaving) String() string {
	return [...]string{staying: "", draining: "draining", removing: removingPrefix + strconv.Itoa(l.from), removed: "removed"}[l.stage]
}

// patch applies only to the version of the host that was read.
func (l leaving) patch(host *v1alpha1.VMHost) []byte {
	value := "null"
	if l.stage != staying {
		value = strconv.Quote(l.String())
	}
	return fmt.Appendf(nil, `{"metadata":{"resourceVersion":%q,"annotations":{%q:%s}}}`, host.ResourceVersion, api.AnnotationScaleIn, value)
}

// past reports whether the replicas no longer count the host.
func (l leaving) past(replicas int) bool {
	return l.stage == removed || l.stage == removing && replicas < l.from
}
