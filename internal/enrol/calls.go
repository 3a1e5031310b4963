package enrol

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	grpccredentials "google.golang.org/grpc/credentials"
	"google.golang.org/grpc/status"

	enrolmentv1 "github.com/vmpool/vmpool/api/enrolment/v1"
	"github.com/vmpool/vmpool/internal/pki"
)

const callTimeout = 10 * time.Second

var (
	// errUnreachable marks a failure that another try may cure.
	errUnreachable = errors.New("no controller answered")
	// ErrRemoved means that the pool no longer knows this host's key.
	ErrRemoved = errors.New("this host has been removed from its pool")
)

type call func(context.Context, enrolmentv1.EnrolmentClient) (*enrolmentv1.Credentials, error)

func (i *Identity) join(ctx context.Context) (*credentials, error) {
	if i.config.Token == nil || i.caFingerprint == "" {
		return nil, errors.New("joining needs a join token and the CA's fingerprint")
	}
	token, err := i.config.Token()
	if err != nil {
		return nil, fmt.Errorf("read the join token: %w", err)
	}
	if token = strings.TrimSpace(strings.TrimPrefix(token, "\uFEFF")); token == "" {
		return nil, errors.New("the join token is empty")
	}
	key, err := joiningKey(i.dir)
	if err != nil {
		return nil, err
	}
	request, err := pki.NewRequest(key)
	if err != nil {
		return nil, err
	}
	granted, err := i.callAny(ctx, nil, func(ctx context.Context, client enrolmentv1.EnrolmentClient) (*enrolmentv1.Credentials, error) {
		response, err := client.Join(ctx, &enrolmentv1.JoinRequest{
			Token: token, Pool: i.config.Pool, Name: i.config.Name, CertificateRequest: request, Endpoints: i.config.Endpoints,
		})
		return response.GetCredentials(), err
	})
	if err != nil {
		return nil, err
	}
	return accept(granted, key, i.caFingerprint, i.host)
}

func (i *Identity) renew(ctx context.Context, current *credentials) (*credentials, error) {
	granted, err := i.callAny(ctx, current.source, func(ctx context.Context, client enrolmentv1.EnrolmentClient) (*enrolmentv1.Credentials, error) {
		response, err := client.Renew(ctx, &enrolmentv1.RenewRequest{Endpoints: i.config.Endpoints})
		return response.GetCredentials(), err
	})
	if err != nil {
		return nil, err
	}
	return accept(granted, current.key, i.caFingerprint, i.host)
}

// callAny returns the first verdict that one of the controllers gives.
func (i *Identity) callAny(ctx context.Context, own pki.Source, do call) (*enrolmentv1.Credentials, error) {
	var failures []error
	answerable := false
	for _, index := range rand.Perm(len(i.config.Controllers)) {
		address := i.config.Controllers[index]
		granted, distrust, err := i.callOne(ctx, address, own, do)
		switch code := status.Code(err); {
		case err == nil:
			return granted, nil
		case distrust != nil:
			failures = append(failures, fmt.Errorf("%s: %w", address, distrust))
		case code == codes.Unavailable || code == codes.DeadlineExceeded || code == codes.Canceled:
			answerable = true
			failures = append(failures, fmt.Errorf("%s: %s", address, status.Convert(err).Message()))
		case code == codes.NotFound:
			return nil, ErrRemoved
		default:
			return nil, fmt.Errorf("%s refused: %s", address, status.Convert(err).Message())
		}
	}
	if answerable {
		return nil, fmt.Errorf("%w: %w", errUnreachable, errors.Join(failures...))
	}
	return nil, fmt.Errorf("check the controllers' addresses, the pool's name and the CA's fingerprint: %w", errors.Join(failures...))
}

// callOne sends nothing until the server has proved to be a controller of this pool. If it failed
// to, distrust says why, which gRPC would report only as text.
func (i *Identity) callOne(ctx context.Context, address string, own pki.Source, do call) (granted *enrolmentv1.Credentials, distrust, err error) {
	var failedCheck atomic.Pointer[error]
	config := pki.ClientConfig(own, func(chain []*x509.Certificate) error {
		err := pki.IsUnder(i.caFingerprint, pki.Controller(i.config.Pool))(chain)
		// A clock that is not yet set at boot soon will be, so that is worth another try.
		if invalid, ok := errors.AsType[x509.CertificateInvalidError](err); err != nil && (!ok || invalid.Reason != x509.Expired) {
			failedCheck.Store(&err)
		}
		return err
	})
	connection, err := grpc.NewClient("passthrough:///"+address, grpc.WithTransportCredentials(grpccredentials.NewTLS(config)), grpc.WithNoProxy())
	if err != nil {
		return nil, nil, err
	}
	defer connection.Close()
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	granted, err = do(ctx, enrolmentv1.NewEnrolmentClient(connection))
	if failed := failedCheck.Load(); failed != nil {
		distrust = *failed
	}
	return granted, distrust, err
}
