package act

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/vmpool/vmpool/internal/ctxtime"
)

// Looks come often at first, since most changes take under a second.
const firstPause, lastPause = 50 * time.Millisecond, time.Second

// A sighting is how far a change is.
type sighting struct {
	done bool
	// blocked is set if the pool has tried, and cannot go on for now.
	blocked bool
	// note is for people, and is the cause when blocked.
	note string
	// quiet keeps a routine note out of the progress. A timeout still gives it.
	quiet bool
}

// unheard is the note while nothing shows that a leader has seen the request.
const unheard = "the pool has not begun; `kubectl vmpool status` shows whether it has a leader"

// await looks until the change is done, has failed or has been blocked for the actor's patience.
// A request that is tried again is blocked only between tries, so the time counts from the first.
func (a Actor) await(ctx context.Context, look func(context.Context) (sighting, error)) error {
	var blockedAt time.Time
	last := unheard
	for pause := firstPause; ; pause = min(pause+pause/4, lastPause) {
		seen, err := look(ctx)
		switch {
		case err == nil && seen.done:
			return nil
		case ctx.Err() != nil:
			return fmt.Errorf("%w: %s", context.Cause(ctx), last)
		case passing(err):
			seen.note = "the API server does not answer: " + err.Error()
		case err != nil:
			return err
		case seen.blocked:
			if blockedAt.IsZero() {
				blockedAt = time.Now()
			}
			if time.Since(blockedAt) >= a.Patience {
				return errors.New(seen.note)
			}
		}
		if seen.note != "" && seen.note != last {
			if last = seen.note; !seen.quiet {
				a.say("%s", last)
			}
		}
		ctxtime.Sleep(ctx, pause)
	}
}

// passing reports whether an error is one that a restart of the API server causes.
func passing(err error) bool {
	_, unreachable := errors.AsType[*url.Error](err)
	return unreachable || apierrors.IsServiceUnavailable(err) || apierrors.IsInternalError(err) || apierrors.IsTooManyRequests(err) ||
		apierrors.IsServerTimeout(err) || apierrors.IsTimeout(err)
}
