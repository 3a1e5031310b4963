package hostclient

import (
	"errors"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/api/strict"
)

// ErrSilent ends a watch on which the host has stopped sending heartbeats.
var ErrSilent = errors.New("the host has gone silent")

// Error is a failed call. Unless it has a Refusal, the host may or may not have acted on it.
type Error struct {
	// Refusal is set when the host turned the call down: it changed nothing, and never will.
	Refusal *hostv1.Refusal

	status *status.Status
}

// Error returns the host's own words, or those of the transport.
func (e *Error) Error() string {
	if message := e.Refusal.GetMessage(); message != "" {
		return strict.Name(message)
	}
	return e.status.Message()
}

// GRPCStatus lets status.Code read the error.
func (e *Error) GRPCStatus() *status.Status { return e.status }

// RefusalOf returns the refusal in err, or nil when there is none.
func RefusalOf(err error) *hostv1.Refusal {
	if failure, ok := errors.AsType[*Error](err); ok {
		return failure.Refusal
	}
	return nil
}

func typed(err error) error {
	reply, ok := status.FromError(err)
	if err == nil || !ok {
		return err
	}
	failure := &Error{status: reply}
	if reply.Code() == codes.FailedPrecondition {
		for _, detail := range reply.Details() {
			if refusal, ok := detail.(*hostv1.Refusal); ok {
				failure.Refusal = refusal
			}
		}
	}
	return failure
}
