// Package act asks a pool for a change through the Kubernetes API, and waits for the outcome.
package act

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/vmpool/vmpool/internal/plugin/cluster"
	"github.com/vmpool/vmpool/internal/plugin/output"
)

// Actor makes changes as one user.
type Actor struct {
	*cluster.Client
	// Progress gets a line for each step.
	Progress io.Writer
	// Patience is how long the pool may report an obstacle before that is an error.
	Patience time.Duration
}

func (a Actor) say(format string, args ...any) {
	fmt.Fprintln(a.Progress, output.Clean(fmt.Sprintf(format, args...)))
}

// Outcome is the report of a change to one object.
type Outcome struct {
	Kind      string `json:"kind"`
	Namespace string `json:"namespace,omitempty"`
	Name      string `json:"name"`
	// Host is where a pod runs now.
	Host    string `json:"host,omitempty"`
	Message string `json:"message"`
}

// Print writes the message.
func (o Outcome) Print(page *output.Page) { page.Line("%s", o.Message) }

// Outcomes is the report of a change to several objects.
type Outcomes struct {
	Items []Outcome `json:"items"`
}

// Print writes each message.
func (o Outcomes) Print(page *output.Page) {
	for _, item := range o.Items {
		item.Print(page)
	}
}

// object is a part of a merge patch, in which nil deletes a field.
type object = map[string]any

// patchFor returns a merge patch that fails on another object of the same name.
func patchFor(uid types.UID, metadata, spec object) []byte {
	own := object{"uid": uid}
	for key, value := range metadata {
		own[key] = value
	}
	patch := object{"metadata": own}
	if spec != nil {
		patch["spec"] = spec
	}
	encoded, _ := json.Marshal(patch) // Callers give only plain values.
	return encoded
}

// tidying returns a context for undoing a request, which outlasts a timeout or an interrupt.
func tidying(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.WithoutCancel(ctx), 15*time.Second)
}
