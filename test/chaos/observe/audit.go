package observe

import (
	"bytes"
	"context"
	"encoding/json"
	"os"
	"path"
	"slices"
	"time"

	"github.com/vmpool/vmpool/internal/devcluster"
	"github.com/vmpool/vmpool/test/chaos/history"
)

// auditEvent is the part of a line of the audit log that is needed here.
type auditEvent struct {
	Verb                     string
	SourceIPs                []string
	ObjectRef                struct{ Resource, Subresource, Namespace, Name string }
	ResponseStatus           struct{ Code int }
	RequestReceivedTimestamp time.Time
	StageTimestamp           time.Time
}

// leadersOwn are the resources that a standby has no reason to write.
var leadersOwn = []string{"pods", "pods/status", "pods/eviction", "nodes", "nodes/status", "vmhosts/status", "vmsnapshots/status"}

// RecordWrites adds the audit log to the history. It is for the end of a run.
func (o *Observer) RecordWrites(ctx context.Context) error {
	controllers, err := o.Cluster.Machines(ctx, devcluster.RoleController)
	if err != nil {
		return err
	}
	replicas := map[string]string{}
	for _, controller := range controllers {
		replicas[controller.Address.String()] = controller.Name
	}
	content, err := os.ReadFile(o.Cluster.Dir.AuditLog())
	for line := range bytes.Lines(content) {
		var event auditEvent
		// A killed API server may leave half a line.
		if json.Unmarshal(line, &event) != nil || event.ResponseStatus.Code/100 != 2 || len(event.SourceIPs) == 0 {
			continue
		}
		write := history.Write{
			At: o.Log.At(event.RequestReceivedTimestamp), Done: o.Log.At(event.StageTimestamp), Replica: replicas[event.SourceIPs[0]],
			Resource: path.Join(event.ObjectRef.Resource, event.ObjectRef.Subresource), Name: event.ObjectRef.Name,
		}
		if write.Resource == "leases" && event.ObjectRef.Namespace == devcluster.Namespace {
			write.Resource = history.Election
		} else if !slices.Contains(leadersOwn, write.Resource) {
			continue
		}
		o.Log.Add(history.Entry{Write: &write})
	}
	return err
}
