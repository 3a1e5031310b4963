package enrolment

import (
	"context"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"net/netip"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/vmpool/vmpool/api"
	enrolmentv1 "github.com/vmpool/vmpool/api/enrolment/v1"
	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/pki"
)

const maxSeeds = 8

// service answers Unavailable for whatever is worth another try; hosts take any other code as final.
type service struct {
	enrolmentv1.UnimplementedEnrolmentServer
	Config
	secret *joinSecret
}

func (s *service) Join(ctx context.Context, request *enrolmentv1.JoinRequest) (*enrolmentv1.JoinResponse, error) {
	certificate, err := s.join(ctx, request)
	if err != nil {
		message := fmt.Sprintf("Host %.63q at %s: %s", request.GetName(), callerAddress(ctx), status.Convert(err).Message())
		if status.Code(err) != codes.Unavailable {
			s.Logger.Warn("refused a host", "reason", message)
			s.Recorder.Event(s.secret.reference(), corev1.EventTypeWarning, "JoinRefused", message)
		}
		return nil, err
	}
	return &enrolmentv1.JoinResponse{Credentials: s.credentials(certificate)}, nil
}

func (s *service) join(ctx context.Context, request *enrolmentv1.JoinRequest) (*x509.Certificate, error) {
	entry, err := s.secret.check(ctx, request.GetToken())
	if errors.As(err, &tokenRefusal{}) {
		return nil, status.Error(codes.Unauthenticated, err.Error())
	} else if err != nil {
		return nil, status.Error(codes.Unavailable, err.Error())
	}
	pool, name := s.Keys.pool, request.GetName()
	if request.GetPool() != pool {
		return nil, status.Errorf(codes.InvalidArgument, "this is pool %q, not %.63q", pool, request.GetPool())
	}
	if problems := validation.IsDNS1123Subdomain(name); len(problems) > 0 {
		return nil, status.Errorf(codes.InvalidArgument, "the host's name is not valid: %s", strings.Join(problems, "; "))
	}
	key, err := pki.RequestKey(request.GetCertificateRequest())
	if err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	certificate, err := s.Keys.authority.Issue(pki.Host(pool, name), key, s.CertificateLifetime)
	if err != nil {
		return nil, status.Error(codes.Internal, err.Error())
	}
	enrolment, err := s.enrolmentOf(name, certificate, request.GetEndpoints())
	if err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}

	host, err := s.Hosts.Create(ctx, &v1alpha1.VMHost{
		ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{api.LabelPool: pool}},
		Spec:       v1alpha1.VMHostSpec{Pool: pool, Enrolment: enrolment},
	}, metav1.CreateOptions{})
	if err == nil {
		s.Logger.Info("host joined", "host", name, "address", enrolment.Address, "entry", entry)
		s.Recorder.Eventf(hostReference(host), corev1.EventTypeNormal, "Joined", "Joined pool %s from %s with the join Secret's %q", pool, callerAddress(ctx), entry)
		return certificate, nil
	}
	if apierrors.IsAlreadyExists(err) {
		host, err = s.Hosts.Get(ctx, name, metav1.GetOptions{})
	}
	switch {
	case err != nil:
		return nil, status.Errorf(codes.Unavailable, "record the host: %v", err)
	case host.DeletionTimestamp != nil:
		return nil, status.Errorf(codes.Unavailable, "VMHost %s is still being removed", name)
	case host.Spec.Pool != pool:
		return nil, status.Errorf(codes.AlreadyExists, "the name %s is taken in another pool: choose another, or remove that host with `kubectl delete vmhost %[1]s`", name)
	case host.Spec.Enrolment.KeyFingerprint != enrolment.KeyFingerprint:
		return nil, status.Errorf(codes.AlreadyExists, "the name %s is held by another key: choose another or, if that machine is gone, run `kubectl delete vmhost %[1]s`", name)
	}
	return certificate, s.record(ctx, host, enrolment)
}

func (s *service) Renew(ctx context.Context, request *enrolmentv1.RenewRequest) (*enrolmentv1.RenewResponse, error) {
	shown, name, err := s.callingHost(ctx)
	if err != nil {
		return nil, err
	}
	enrolment, err := s.enrolmentOf(name, shown, request.GetEndpoints())
	if err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	host, err := s.Hosts.Get(ctx, name, metav1.GetOptions{})
	if err != nil && !apierrors.IsNotFound(err) {
		return nil, status.Errorf(codes.Unavailable, "look the host up: %v", err)
	}
	if err != nil || host.DeletionTimestamp != nil || host.Spec.Pool != s.Keys.pool || host.Spec.Enrolment.KeyFingerprint != enrolment.KeyFingerprint {
		return nil, status.Errorf(codes.NotFound, "host %s has been removed from pool %s", name, s.Keys.pool)
	}
	if err := s.record(ctx, host, enrolment); err != nil {
		return nil, err
	}
	certificate, err := s.Keys.authority.Issue(pki.Host(s.Keys.pool, name), shown.PublicKey, s.CertificateLifetime)
	if err != nil {
		return nil, status.Error(codes.Internal, err.Error())
	}
	if time.Now().After(shown.NotAfter) {
		s.Recorder.Eventf(hostReference(host), corev1.EventTypeNormal, "CertificateReplaced", "Replaced a certificate that expired at %s", shown.NotAfter.Format(time.RFC3339))
	}
	return &enrolmentv1.RenewResponse{Credentials: s.credentials(certificate)}, nil
}

// callingHost accepts an expired certificate: what admits a host is the key in its VMHost, so
// one that was off for long needs no token to come back.
func (s *service) callingHost(ctx context.Context) (certificate *x509.Certificate, name string, err error) {
	if caller, ok := peer.FromContext(ctx); ok {
		if info, ok := caller.AuthInfo.(credentials.TLSInfo); ok && len(info.State.PeerCertificates) > 0 {
			certificate = info.State.PeerCertificates[0]
		}
	}
	if certificate == nil {
		return nil, "", status.Error(codes.Unauthenticated, "renewal needs the host's certificate")
	}
	at := time.Now()
	if at.After(certificate.NotAfter) {
		at = certificate.NotAfter
	}
	identity, err := pki.Verify(s.Keys.authority.Certificate(), certificate, at)
	if err != nil {
		return nil, "", status.Error(codes.Unauthenticated, err.Error())
	}
	if identity != pki.Host(s.Keys.pool, identity.Name) {
		return nil, "", status.Errorf(codes.PermissionDenied, "the caller is %s, not a host of pool %q", identity, s.Keys.pool)
	}
	return certificate, identity.Name, nil
}

// record writes where a known host now listens.
func (s *service) record(ctx context.Context, host *v1alpha1.VMHost, enrolment v1alpha1.Enrolment) error {
	if host.Spec.Enrolment == enrolment {
		return nil
	}
	type operation struct {
		Op    string             `json:"op"`
		Path  string             `json:"path"`
		Value v1alpha1.Enrolment `json:"value"`
	}
	// The test keeps a host that was replaced meanwhile from taking its name back.
	patch, err := json.Marshal([]operation{{"test", "/spec/enrolment", host.Spec.Enrolment}, {"replace", "/spec/enrolment", enrolment}})
	if err == nil {
		_, err = s.Hosts.Patch(ctx, host.Name, types.JSONPatchType, patch, metav1.PatchOptions{})
	}
	if err != nil {
		return status.Errorf(codes.Unavailable, "record the host's address: %v", err)
	}
	s.Recorder.Eventf(hostReference(host), corev1.EventTypeNormal, "EndpointsChanged", "Now listens on %s, ports %d, %d and %d", enrolment.Address, enrolment.APIPort, enrolment.KeeperPort, enrolment.GossipPort)
	return nil
}

func (s *service) credentials(certificate *x509.Certificate) *enrolmentv1.Credentials {
	seeds := s.Seeds()
	return &enrolmentv1.Credentials{
		Certificate:   certificate.Raw,
		CaCertificate: s.Keys.authority.Certificate().Raw,
		GossipKey:     s.Keys.gossipKey,
		GossipSeeds:   seeds[:min(len(seeds), maxSeeds)],
	}
}

func (s *service) enrolmentOf(name string, certificate *x509.Certificate, endpoints *enrolmentv1.Endpoints) (v1alpha1.Enrolment, error) {
	address, err := netip.ParseAddr(endpoints.GetAddress())
	if err != nil || address.IsUnspecified() || address.IsMulticast() || address.Zone() != "" {
		return v1alpha1.Enrolment{}, fmt.Errorf("the host's address %.63q is not a unicast IP address", endpoints.GetAddress())
	}
	for _, port := range []uint32{endpoints.GetApiPort(), endpoints.GetKeeperPort(), endpoints.GetGossipPort()} {
		if port == 0 || port > math.MaxUint16 {
			return v1alpha1.Enrolment{}, fmt.Errorf("the host's port %d is not between 1 and %d", port, math.MaxUint16)
		}
	}
	// Names are unique, so this keeps two hosts from claiming one node.
	if node := endpoints.GetNodeName(); node != "" && node != name {
		return v1alpha1.Enrolment{}, fmt.Errorf("a host that is a cluster node takes the node's name, but %s claims to be node %.63q", name, node)
	}
	// The controller will put pods on that node, and hold up its drains.
	if node := endpoints.GetNodeName(); node != "" && s.NodeAddresses != nil {
		if owned := s.NodeAddresses(node); len(owned) > 0 && !slices.Contains(owned, address.Unmap()) {
			return v1alpha1.Enrolment{}, fmt.Errorf("the host claims to be node %s, but %s is none of that node's internal addresses %v", node, address, owned)
		}
	}
	return v1alpha1.Enrolment{
		KeyFingerprint: pki.Fingerprint(certificate),
		Address:        address.Unmap().String(),
		APIPort:        int32(endpoints.GetApiPort()),
		GossipPort:     int32(endpoints.GetGossipPort()),
		KeeperPort:     int32(endpoints.GetKeeperPort()),
		NodeName:       endpoints.GetNodeName(),
	}, nil
}

func hostReference(host *v1alpha1.VMHost) *corev1.ObjectReference {
	return &corev1.ObjectReference{APIVersion: v1alpha1.GroupVersion.String(), Kind: "VMHost", Name: host.Name, UID: host.UID}
}

func callerAddress(ctx context.Context) string {
	if caller, ok := peer.FromContext(ctx); ok {
		if address, err := netip.ParseAddrPort(caller.Addr.String()); err == nil {
			return address.Addr().String()
		}
	}
	return "an unknown address"
}
