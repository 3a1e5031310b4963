package election

import (
	"context"
	"errors"
	"net/http"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/tools/record"
)

// ErrNotLeading is the error of something that a term tried after its end.
var ErrNotLeading = errors.New("this replica no longer leads")

type lockKey struct{}

// Holds reports whether the term that ctx belongs to still has the lease. It reads the clock: a
// process that thaws runs all its goroutines at once, and some get ahead of the one that ends ctx.
// A context from outside any term holds until it ends.
func Holds(ctx context.Context) bool {
	lock, inTerm := ctx.Value(lockKey{}).(*timedLock)
	return ctx.Err() == nil && (!inTerm || lock.left() > 0)
}

// GuardWrites wraps a transport to the API server, so that no write of a term leaves after its end.
// One that is already past this machine lands only if its object has not changed since.
func GuardWrites(next http.RoundTripper) http.RoundTripper { return guardedTransport{next} }

type guardedTransport struct{ next http.RoundTripper }

func (t guardedTransport) RoundTrip(request *http.Request) (*http.Response, error) {
	if request.Method == http.MethodGet || Holds(request.Context()) {
		return t.next.RoundTrip(request)
	}
	if request.Body != nil {
		_ = request.Body.Close() // Nothing of it was read.
	}
	if err := request.Context().Err(); err != nil {
		return nil, err
	}
	return nil, ErrNotLeading
}

// WrappedRoundTripper lets client-go reach the transport underneath.
func (t guardedTransport) WrappedRoundTripper() http.RoundTripper { return t.next }

// GuardEvents returns a recorder that falls silent at the end of a term. Events are written in the
// background, where GuardWrites cannot tell whose they are.
func GuardEvents(term context.Context, next record.EventRecorder) record.EventRecorder {
	return guardedRecorder{func() bool { return Holds(term) }, next}
}

type guardedRecorder struct {
	holds func() bool
	next  record.EventRecorder
}

func (r guardedRecorder) Event(object runtime.Object, kind, reason, message string) {
	if r.holds() {
		r.next.Event(object, kind, reason, message)
	}
}

func (r guardedRecorder) Eventf(object runtime.Object, kind, reason, format string, args ...any) {
	if r.holds() {
		r.next.Eventf(object, kind, reason, format, args...)
	}
}

func (r guardedRecorder) AnnotatedEventf(object runtime.Object, annotations map[string]string, kind, reason, format string, args ...any) {
	if r.holds() {
		r.next.AnnotatedEventf(object, annotations, kind, reason, format, args...)
	}
}
