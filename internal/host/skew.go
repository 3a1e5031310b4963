package host

import (
	"fmt"

	"google.golang.org/protobuf/proto"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/api/strict"
	"github.com/vmpool/vmpool/internal/version"
)

// unsupported refuses a request of which this hostd would carry out only a part. It is nil for any other.
func unsupported(request proto.Message) error {
	if err := strict.Check(request); err != nil {
		return &refusal{hostv1.Refusal_REASON_UNSUPPORTED, fmt.Sprintf("hostd %s is too old for this: %v", version.Version, err)}
	}
	return nil
}

// understand is unsupported for a call that has nothing else to do before it fails.
func (h *Host) understand(request proto.Message) error {
	if err := unsupported(request); err != nil {
		return h.fail(err)
	}
	return nil
}

// onlyStop is what the host takes of a description that it does not know whole.
func onlyStop(current, next *podv1.Pod) *podv1.Pod {
	pod := proto.CloneOf(current)
	pod.Stop = next.Stop
	return pod
}

// speaking names the protocol in the first message of a watch.
func speaking(leaders uint32, send func(*hostv1.WatchResponse) error) func(*hostv1.WatchResponse) error {
	spoken := min(max(leaders, 1), hostv1.ProtocolVersion)
	return func(page *hostv1.WatchResponse) error {
		page.ProtocolVersion, spoken = spoken, 0
		return send(page)
	}
}
