package enrolment

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/watch"
)

const (
	joinSecretResync = 5 * time.Minute
	joinSecretRetry  = time.Second
)

// joinSecret keeps the join Secret whole and its token fresh. Every replica runs one; the API
// server's optimistic locking settles their races.
type joinSecret struct {
	Config
	name string
	// known is the Secret as last read. With lookups, it keeps callers who hold no token from
	// loading the API server or crowding out those who do.
	known   atomic.Pointer[corev1.Secret]
	lookups *rate.Limiter
}

func newJoinSecret(config Config) *joinSecret {
	return &joinSecret{Config: config, name: JoinSecret(config.Keys.pool), lookups: rate.NewLimiter(5, 20)}
}

func (j *joinSecret) run(ctx context.Context) {
	for ctx.Err() == nil {
		pause := joinSecretRetry / 10
		err := j.refreshAndWait(ctx)
		if err != nil && !apierrors.IsConflict(err) && !apierrors.IsAlreadyExists(err) && ctx.Err() == nil {
			j.Logger.Warn("cannot keep the join Secret", "secret", j.name, "error", err)
			pause = joinSecretRetry
		}
		select {
		case <-ctx.Done():
		case <-time.After(pause):
		}
	}
}

// refreshAndWait returns when the Secret has changed, or its token is due to be replaced.
func (j *joinSecret) refreshAndWait(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, joinSecretResync)
	defer cancel()
	// Watching from before the read misses no change. The watch opens with the present state.
	changes, err := j.Keys.secrets.Watch(ctx, metav1.ListOptions{FieldSelector: fields.OneTermEqualSelector("metadata.name", j.name).String()})
	if err != nil {
		return err
	}
	defer changes.Stop()
	secret, err := j.refresh(ctx)
	if err != nil {
		return err
	}
	j.known.Store(secret)
	defer j.known.Store(nil)
	var due <-chan time.Time
	if expiry, err := tokens(secret.Data).expiry(entryToken); err != nil {
		j.Recorder.Event(secret, corev1.EventTypeWarning, "InvalidJoinToken", err.Error())
	} else if !expiry.IsZero() {
		due = time.After(time.Until(expiry))
	}
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-due:
			return nil
		case change := <-changes.ResultChan():
			seen, ok := change.Object.(*corev1.Secret)
			if !ok || change.Type == watch.Deleted || !maps.EqualFunc(seen.Data, secret.Data, bytes.Equal) {
				return nil
			}
		}
	}
}

func (j *joinSecret) refresh(ctx context.Context) (*corev1.Secret, error) {
	secret, err := j.Keys.secrets.Get(ctx, j.name, metav1.GetOptions{})
	missing := apierrors.IsNotFound(err)
	if missing {
		secret = &corev1.Secret{ObjectMeta: secretMeta(j.name, j.Keys.pool)}
	} else if err != nil {
		return nil, err
	}
	before := secret.Data
	secret.Data = tokens(before).refreshed(j.Keys.CAFingerprint(), j.TokenLifetime, time.Now())
	switch {
	case missing:
		secret, err = j.Keys.secrets.Create(ctx, secret, metav1.CreateOptions{})
	case !maps.EqualFunc(before, secret.Data, bytes.Equal):
		secret, err = j.Keys.secrets.Update(ctx, secret, metav1.UpdateOptions{})
	}
	if err != nil {
		return nil, err
	}
	if !bytes.Equal(before[entryToken], secret.Data[entryToken]) {
		j.Logger.Info("made a new join token", "secret", j.name)
		j.Recorder.Event(secret, corev1.EventTypeNormal, "NewJoinToken", "Made a new join token; hosts that have joined are not affected")
	}
	return secret, nil
}

// tokenRefusal is a verdict on a token, as opposed to a failure to reach one.
type tokenRefusal struct{ error }

// check returns the entry that holds a token. A refusal is final for the host, so it rests only
// on a fresh read.
func (j *joinSecret) check(ctx context.Context, token string) (entry string, err error) {
	if known := j.known.Load(); known != nil {
		if entry, err := tokens(known.Data).check(token, time.Now()); err == nil {
			return entry, nil
		}
	}
	if !j.lookups.Allow() {
		return "", errors.New("too many unknown join tokens have been shown lately")
	}
	secret, err := j.Keys.secrets.Get(ctx, j.name, metav1.GetOptions{})
	if err != nil {
		return "", fmt.Errorf("read the join Secret: %w", err)
	}
	if entry, err = tokens(secret.Data).check(token, time.Now()); err != nil {
		return "", tokenRefusal{err}
	}
	return entry, nil
}

// reference is what events about refused hosts are attached to, since those have no VMHost.
func (j *joinSecret) reference() *corev1.ObjectReference {
	reference := &corev1.ObjectReference{APIVersion: "v1", Kind: "Secret", Namespace: j.Keys.namespace, Name: j.name}
	if known := j.known.Load(); known != nil {
		reference.UID = known.UID
	}
	return reference
}
