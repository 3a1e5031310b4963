// Package tracing records a pod's start as one OpenTelemetry trace across the leader and the host.
//
// A nil Tracer gives nil Spans, whose methods do nothing, so callers need no checks and tracing
// that is off allocates nothing.
package tracing

import (
	"context"
	"sync/atomic"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/trace"
)

// maxSteps bounds the trace of a pod that retries for ever.
const maxSteps = 100

// Key names an attribute. These are all there are, and none can hold a secret.
type Key attribute.Key

// The attributes of spans.
const (
	Namespace Key = "k8s.namespace.name"
	PodName   Key = "k8s.pod.name"
	PodUID    Key = "k8s.pod.uid"
	Container Key = "k8s.container.name"
	Host      Key = "vmpool.host"
	// Result is one word on how a span ended.
	Result Key = "vmpool.result"
)

// Tracer begins spans.
type Tracer struct{ tracer trace.Tracer }

// New returns a Tracer whose spans go to the provider.
func New(provider trace.TracerProvider) *Tracer {
	return &Tracer{provider.Tracer("github.com/vmpool/vmpool")}
}

// Begin begins a trace.
func (t *Tracer) Begin(name string) *Span {
	if t == nil {
		return nil
	}
	return t.begin(context.Background(), name, trace.SpanKindInternal)
}

func (t *Tracer) begin(parent context.Context, name string, kind trace.SpanKind) *Span {
	_, span := t.tracer.Start(parent, name, trace.WithSpanKind(kind))
	return &Span{tracer: t, span: span}
}

// Span is work that is under way. It is safe for concurrent use. One that never ends is not exported.
type Span struct {
	tracer *Tracer
	span   trace.Span
	parent *Span
	ended  atomic.Bool
	// steps counts those that have ended.
	steps atomic.Int32
}

// Step begins a part of the work. Once the span has ended it returns nil, so that what a pod does
// later in its life, by the same code, stays out of the trace.
func (s *Span) Step(name string) *Span { return s.step(name, trace.SpanKindInternal) }

func (s *Span) step(name string, kind trace.SpanKind) *Span {
	if !s.Open() || s.steps.Load() >= maxSteps {
		return nil
	}
	step := s.tracer.begin(trace.ContextWithSpan(context.Background(), s.span), name, kind)
	step.parent = s
	return step
}

// Open reports whether the span exists and has yet to end.
func (s *Span) Open() bool { return s != nil && !s.ended.Load() }

// With sets an attribute.
func (s *Span) With(key Key, value string) *Span {
	if s.Open() {
		s.span.SetAttributes(attribute.Key(key).String(value))
	}
	return s
}

// WithPod says which pod the span is about.
func (s *Span) WithPod(namespace, name, uid string) *Span {
	return s.With(Namespace, namespace).With(PodName, name).With(PodUID, uid)
}

// End ends the span, as failed if there is an error. The error's text is left out, since it can
// quote a pod's description or a registry's signed URL. Only the first call counts.
func (s *Span) End(err error) {
	if s == nil || s.ended.Swap(true) {
		return
	}
	if err != nil {
		s.span.SetStatus(codes.Error, "")
	}
	s.span.End()
	if s.parent != nil {
		s.parent.steps.Add(1)
	}
}

// Outcome is how a pod's start has ended.
type Outcome string

// The outcomes of a start.
const (
	Ready Outcome = "ready"
	// Ended is for a pod that succeeded or failed before it was seen to be ready.
	Ended Outcome = "ended"
	// Withdrawn is for a pod that was deleted, hibernated or taken off its host first.
	Withdrawn Outcome = "withdrawn"
	// Interrupted says that the leader's term or hostd ended first. The start itself goes on.
	Interrupted Outcome = "interrupted"
)

// Finish ends the span of a whole start.
func (s *Span) Finish(outcome Outcome) { s.With(Result, string(outcome)).End(nil) }
