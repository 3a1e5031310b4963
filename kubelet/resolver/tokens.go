package resolver

import (
	"cmp"
	"math/rand/v2"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const (
	maxTokenAge    = 24 * time.Hour
	minTokenRetry  = 500 * time.Millisecond
	maxTokenRetry  = 30 * time.Second
	maxTokenJitter = 10 * time.Second
)

type tokenKey struct {
	audience string
	lifetime time.Duration
}

type token struct {
	value   string
	expires time.Time
	// due is when to ask the API server again: to renew, or after a failure.
	due     time.Time
	backoff time.Duration
	err     error
}

// Token renews at four fifths of a token's life, and serves the old one for as long as that fails.
func (s *podSources) Token(audience string, lifetime time.Duration) (string, error) {
	key := tokenKey{audience, lifetime}
	current := s.state.tokens[key]
	if current == nil {
		current = &token{}
		s.state.tokens[key] = current
	}
	now := time.Now()
	if !now.Before(current.due) {
		s.renew(key, current, now)
	}
	s.revisitAt(current.due)
	if current.err != nil && !now.Before(current.expires) {
		return "", current.err
	}
	return current.value, nil
}

func (s *podSources) renew(key tokenKey, current *token, now time.Time) {
	request := &authenticationv1.TokenRequest{Spec: authenticationv1.TokenRequestSpec{
		ExpirationSeconds: new(int64(key.lifetime / time.Second)),
		BoundObjectRef:    &authenticationv1.BoundObjectReference{APIVersion: "v1", Kind: "Pod", Name: s.pod.Name, UID: s.pod.UID},
	}}
	if key.audience != "" {
		request.Spec.Audiences = []string{key.audience}
	}
	account := cmp.Or(s.pod.Spec.ServiceAccountName, "default")
	issued, err := s.resolver.config.Client.CoreV1().ServiceAccounts(s.pod.Namespace).CreateToken(s.ctx, account, request, metav1.CreateOptions{})
	if err != nil {
		s.resolver.config.Logger.Warn("Cannot get a service account token", "namespace", s.pod.Namespace, "pod", s.pod.Name, "error", err)
		current.backoff = min(max(2*current.backoff, minTokenRetry), maxTokenRetry)
		current.err, current.due = err, now.Add(current.backoff)
		return
	}
	// The server may shorten the life. Counting it from our own clock makes skew harmless.
	life := key.lifetime
	if granted := issued.Spec.ExpirationSeconds; granted != nil {
		life = time.Duration(*granted) * time.Second
	}
	// The jitter spreads out the renewals of pods that a new leader took over all at once.
	age := max(min(life/5*4, maxTokenAge)-rand.N(maxTokenJitter), maxTokenRetry)
	*current = token{value: issued.Status.Token, expires: now.Add(life), due: now.Add(age)}
}
