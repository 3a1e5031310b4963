package events

import (
	"context"
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/tools/record"
)

// slowSink takes warnings, and holds up the first event of another type for good.
type slowSink struct {
	record.EventSink
	test     context.Context
	warnings chan string
}

func (s slowSink) Create(event *corev1.Event) (*corev1.Event, error) {
	if event.Type == corev1.EventTypeWarning {
		s.warnings <- event.Reason
	} else {
		<-s.test.Done()
	}
	return event, nil
}

func TestABurstOfOrdinaryEventsHoldsUpNoWarning(t *testing.T) {
	sink := slowSink{test: t.Context(), warnings: make(chan string)}
	recorder, stop := Start(sink, runtime.NewScheme(), corev1.EventSource{})
	defer stop()
	pod := func(i int) *corev1.ObjectReference { return &corev1.ObjectReference{Kind: "Pod", Name: fmt.Sprint(i)} }
	for i := range 500 {
		recorder.Event(pod(i), corev1.EventTypeNormal, "Started", "")
	}
	recorder.Eventf(pod(0), corev1.EventTypeWarning, "VMFailed", "lost")
	assert.Equal(t, "VMFailed", <-sink.warnings)
}
