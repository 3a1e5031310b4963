// Package registry finds images in registries and their mirrors, and downloads their layers.
package registry

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"os"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/distribution/reference"
	"github.com/google/go-containerregistry/pkg/name"
)

// Config says how registries are reached.
type Config struct {
	// Mirrors have the form REGISTRY=URL, and are tried in order before the registry itself.
	Mirrors []string
	// CAFiles hold PEM certificates that are trusted besides the machine's.
	CAFiles []string
	// Insecure lists the hosts that may use plain HTTP or a certificate that can't be verified.
	Insecure []string
	// Blocked lists the addresses that Download refuses.
	Blocked []netip.Prefix
	// StallTimeout ends a request that makes no progress for this long.
	StallTimeout time.Duration
	// Architecture chooses among the images of an index. It is spelled like GOARCH.
	Architecture string
}

// Client talks to registries. It keeps no credentials between calls.
type Client struct {
	config               Config
	mirrors              map[string][]*url.URL
	verified, unverified *http.Transport
}

// NewClient checks the configuration and reads its files.
func NewClient(config Config) (*Client, error) {
	roots, err := loadRoots(config.CAFiles)
	if err != nil {
		return nil, err
	}
	client := &Client{
		config:     config,
		mirrors:    map[string][]*url.URL{},
		verified:   newTransport(&tls.Config{RootCAs: roots}),
		unverified: newTransport(&tls.Config{InsecureSkipVerify: true}),
	}
	for _, host := range config.Insecure {
		if !isHost(host) {
			return nil, fmt.Errorf("insecure registry %q: want a host with an optional port, such as registry.example:5000", host)
		}
	}
	for _, mirror := range config.Mirrors {
		host, address, _ := strings.Cut(mirror, "=")
		parsed, err := url.Parse(address)
		if err == nil && parsed.User != nil {
			return nil, fmt.Errorf("registry mirror %s: the URL must not hold credentials", parsed.Redacted())
		}
		if err != nil || !isHost(host) || !isHost(parsed.Host) || parsed.RawQuery != "" || parsed.Scheme != "https" && parsed.Scheme != "http" {
			return nil, fmt.Errorf("registry mirror %q: want REGISTRY=URL, such as docker.io=https://mirror.example", mirror)
		}
		if host == name.DefaultRegistry {
			host = "docker.io"
		}
		client.mirrors[host] = append(client.mirrors[host], parsed)
	}
	return client, nil
}

// Close drops idle connections.
func (c *Client) Close() {
	c.verified.CloseIdleConnections()
	c.unverified.CloseIdleConnections()
}

var isHost = regexp.MustCompile("^(?:" + reference.DomainRegexp.String() + ")$").MatchString

func loadRoots(files []string) (*x509.CertPool, error) {
	roots, err := x509.SystemCertPool()
	if err != nil {
		return nil, fmt.Errorf("read the machine's CA certificates: %w", err)
	}
	for _, file := range files {
		certificates, err := os.ReadFile(file)
		if err != nil {
			return nil, fmt.Errorf("registry CA file: %w", err)
		}
		if !roots.AppendCertsFromPEM(certificates) {
			return nil, fmt.Errorf("registry CA file %s holds no PEM certificate", file)
		}
	}
	return roots, nil
}

// endpoint is one place to ask for a repository.
type endpoint struct {
	repository name.Repository
	transport  http.RoundTripper
	mirror     bool
}

// endpoints returns the mirrors of an image's registry, then the registry itself.
func (c *Client) endpoints(image reference.Named) ([]endpoint, error) {
	domain := reference.Domain(image)
	var endpoints []endpoint
	for i, address := range append(slices.Clone(c.mirrors[domain]), &url.URL{Host: domain}) {
		mirror := i < len(c.mirrors[domain])
		transport := &guardedTransport{
			client:    c,
			plainHTTP: address.Scheme == "http" || slices.Contains(c.config.Insecure, address.Host) || isLoopback(address.Host),
		}
		if mirror {
			transport.mirrorHost, transport.upstream = address.Host, domain
		}
		var options []name.Option
		if transport.plainHTTP {
			options = append(options, name.Insecure)
		}
		host, err := name.NewRegistry(address.Host, options...)
		if err != nil {
			return nil, err
		}
		repository := host.Repo(strings.Trim(address.Path, "/"), reference.Path(image))
		endpoints = append(endpoints, endpoint{repository, transport, mirror})
	}
	return endpoints, nil
}

func isLoopback(host string) bool {
	if bare, _, err := net.SplitHostPort(host); err == nil {
		host = bare
	}
	address, err := netip.ParseAddr(strings.Trim(host, "[]"))
	return host == "localhost" || err == nil && address.IsLoopback()
}
