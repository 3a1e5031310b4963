// Package events writes the pool's Kubernetes events.
package events

import (
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/tools/record"
)

// Start returns a recorder with one queue for warnings and one for the rest. A full queue drops what
// comes, and a burst of pods fills one with events that nobody will miss.
func Start(sink record.EventSink, kinds *runtime.Scheme, source corev1.EventSource) (_ record.EventRecorder, stop func()) {
	normal, warnings := record.NewBroadcaster(), record.NewBroadcaster()
	normal.StartRecordingToSink(sink)
	warnings.StartRecordingToSink(sink)
	return byType{normal.NewRecorder(kinds, source), warnings.NewRecorder(kinds, source)}, func() {
		normal.Shutdown()
		warnings.Shutdown()
	}
}

type byType struct{ normal, warnings record.EventRecorder }

func (b byType) of(kind string) record.EventRecorder {
	if kind == corev1.EventTypeWarning {
		return b.warnings
	}
	return b.normal
}

func (b byType) Event(object runtime.Object, kind, reason, message string) {
	b.of(kind).Event(object, kind, reason, message)
}

func (b byType) Eventf(object runtime.Object, kind, reason, format string, args ...any) {
	b.of(kind).Eventf(object, kind, reason, format, args...)
}

func (b byType) AnnotatedEventf(object runtime.Object, annotations map[string]string, kind, reason, format string, args ...any) {
	b.of(kind).AnnotatedEventf(object, annotations, kind, reason, format, args...)
}
