package server

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/cache"
	x509auth "k8s.io/apiserver/pkg/authentication/request/x509"
	"k8s.io/apiserver/pkg/authentication/user"
)

// Verdicts are remembered for as long as the kubelet remembers them.
const (
	tokenLife     = 2 * time.Minute
	allowedLife   = 5 * time.Minute
	deniedLife    = 30 * time.Second
	verdictsKept  = 4096
	reviewTimeout = 10 * time.Second
)

// guard decides who is calling, and whether they may.
type guard struct {
	config       Config
	clientCAs    *clientCAs
	certificates *x509auth.Authenticator
	tokens       *cache.LRUExpireCache
	decisions    *cache.LRUExpireCache
}

type denial struct {
	code    int
	access  string
	message string
}

func newGuard(config Config) (*guard, error) {
	authorities, err := newClientCAs(config)
	if err != nil {
		return nil, err
	}
	return &guard{
		config:       config,
		clientCAs:    authorities,
		certificates: x509auth.NewDynamic(authorities.verifyOptions, x509auth.CommonNameUserConversion),
		tokens:       cache.NewLRUExpireCache(verdictsKept),
		decisions:    cache.NewLRUExpireCache(verdictsKept),
	}, nil
}

func (g *guard) admit(r *http.Request, needs permission) *denial {
	ctx, cancel := context.WithTimeout(r.Context(), reviewTimeout)
	defer cancel()
	caller, err := g.authenticate(ctx, r)
	if err != nil {
		g.config.Logger.Warn("Cannot review a token", "error", err)
	}
	if caller == nil {
		return &denial{http.StatusUnauthorized, "unauthenticated", "Unauthorized"}
	}
	asked := fmt.Sprintf("(user=%s, verb=%s, resource=nodes, subresource(s)=%v)", caller.Username, needs.verb, needs.subresources)
	for _, subresource := range needs.subresources {
		allowed, err := g.authorize(ctx, caller, needs.verb, subresource)
		if err != nil {
			g.config.Logger.Warn("Cannot review access", "user", caller.Username, "error", err)
			return &denial{http.StatusInternalServerError, "error", "Authorization error " + asked}
		}
		if allowed {
			return nil
		}
	}
	return &denial{http.StatusForbidden, "forbidden", "Forbidden " + asked}
}

// authenticate returns nil for a caller who has proved no identity.
func (g *guard) authenticate(ctx context.Context, r *http.Request) (*authenticationv1.UserInfo, error) {
	response, ok, err := g.certificates.AuthenticateRequest(r)
	if err != nil {
		g.config.Logger.Info("Refused a client certificate", "client", r.RemoteAddr, "error", err)
	} else if ok {
		groups := append([]string{user.AllAuthenticated}, response.User.GetGroups()...)
		return &authenticationv1.UserInfo{Username: response.User.GetName(), UID: response.User.GetUID(), Groups: groups}, nil
	}

	scheme, token, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	if token = strings.TrimSpace(token); !strings.EqualFold(scheme, "bearer") || token == "" {
		return nil, nil
	}
	key := sha256.Sum256([]byte(token))
	if known, ok := g.tokens.Get(key); ok {
		return known.(*authenticationv1.UserInfo), nil
	}
	review := &authenticationv1.TokenReview{Spec: authenticationv1.TokenReviewSpec{Token: token}}
	review, err = g.config.Client.AuthenticationV1().TokenReviews().Create(ctx, review, metav1.CreateOptions{})
	if err != nil {
		return nil, err
	}
	var caller *authenticationv1.UserInfo
	life := deniedLife
	if review.Status.Authenticated {
		caller, life = new(review.Status.User), tokenLife
	}
	g.tokens.Add(key, caller, life)
	return caller, nil
}

func (g *guard) authorize(ctx context.Context, caller *authenticationv1.UserInfo, verb, subresource string) (bool, error) {
	spec := authorizationv1.SubjectAccessReviewSpec{
		User:   caller.Username,
		UID:    caller.UID,
		Groups: caller.Groups,
		Extra:  map[string]authorizationv1.ExtraValue{},
		ResourceAttributes: &authorizationv1.ResourceAttributes{
			Verb: verb, Version: "v1", Resource: "nodes", Subresource: subresource, Name: g.config.NodeName,
		},
	}
	for name, values := range caller.Extra {
		spec.Extra[name] = authorizationv1.ExtraValue(values)
	}
	question, err := json.Marshal(spec)
	if err != nil {
		return false, err
	}
	key := sha256.Sum256(question)
	if allowed, ok := g.decisions.Get(key); ok {
		return allowed.(bool), nil
	}
	review, err := g.config.Client.AuthorizationV1().SubjectAccessReviews().Create(ctx, &authorizationv1.SubjectAccessReview{Spec: spec}, metav1.CreateOptions{})
	if err != nil {
		return false, err
	}
	life := deniedLife
	if review.Status.Allowed {
		life = allowedLife
	}
	g.decisions.Add(key, review.Status.Allowed, life)
	return review.Status.Allowed, nil
}
