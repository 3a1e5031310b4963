// Package pki is a pool's certificate authority, and the TLS configurations that tell its
// controllers from its hosts.
package pki

import (
	"crypto/x509"
	"errors"
	"fmt"
	"net/url"
	"strings"
)

// Role is what the holder of a certificate may act as.
type Role string

// The roles in a pool.
const (
	RoleController Role = "controller"
	RoleHost       Role = "host"
	RoleGateway    Role = "gateway"
)

const identityScheme = "vmpool"

// Identity is who a certificate belongs to. It is carried as the certificate's only URI,
// vmpool://POOL/controller, vmpool://POOL/gateway or vmpool://POOL/host/NAME.
type Identity struct {
	Pool string
	Role Role
	// Name is set only for a host: controllers and gateways are interchangeable.
	Name string
}

// Controller returns the identity that all controllers of a pool share.
func Controller(pool string) Identity { return Identity{Pool: pool, Role: RoleController} }

// Gateway returns the identity that all gateways of a pool share. It may only read routes.
func Gateway(pool string) Identity { return Identity{Pool: pool, Role: RoleGateway} }

// Host returns the identity of one host.
func Host(pool, name string) Identity { return Identity{Pool: pool, Role: RoleHost, Name: name} }

func (i Identity) String() string {
	if i.Role != RoleHost {
		return fmt.Sprintf("a %s of pool %q", i.Role, i.Pool)
	}
	return fmt.Sprintf("host %q of pool %q", i.Name, i.Pool)
}

func (i Identity) uri() *url.URL {
	path := "/" + string(i.Role)
	if i.Name != "" {
		path += "/" + i.Name
	}
	return &url.URL{Scheme: identityScheme, Host: i.Pool, Path: path}
}

// IdentityOf reads the identity that a certificate claims. It does not verify the certificate.
func IdentityOf(certificate *x509.Certificate) (Identity, error) {
	if len(certificate.URIs) != 1 || certificate.URIs[0].Scheme != identityScheme {
		return Identity{}, errors.New("the certificate belongs to no controller or host")
	}
	uri := certificate.URIs[0]
	role, name, _ := strings.Cut(strings.TrimPrefix(uri.Path, "/"), "/")
	switch {
	case Role(role) == RoleController && name == "":
		return Controller(uri.Host), nil
	case Role(role) == RoleGateway && name == "":
		return Gateway(uri.Host), nil
	case Role(role) == RoleHost && name != "":
		return Host(uri.Host, name), nil
	}
	return Identity{}, fmt.Errorf("the certificate's identity %q is of an unknown kind", uri)
}
