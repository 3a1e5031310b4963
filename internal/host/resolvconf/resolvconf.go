// Package resolvconf gives a pod those of the host's DNS settings that its dnsPolicy asks for.
package resolvconf

import (
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"slices"
	"strings"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

// The limits of Kubernetes, which follow those of the C library.
const (
	maxNameservers = 3
	maxSearches    = 32
)

// Candidates returns the files that may hold the machine's settings. The later ones list the real
// servers behind the stubs of systemd-resolved and NetworkManager.
func Candidates() []string {
	return []string{"/etc/resolv.conf", "/run/systemd/resolve/resolv.conf", "/run/NetworkManager/no-stub-resolv.conf"}
}

// Read returns the settings in the first of the files that names a server which a VM can reach.
// If none does, it returns those of the first that exists, without servers.
func Read(paths ...string) (*podv1.Resolver, error) {
	var first *podv1.Resolver
	for _, path := range paths {
		content, err := os.ReadFile(path)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		}
		if err != nil {
			return nil, err
		}
		resolver := parse(string(content))
		if len(resolver.Nameservers) > 0 {
			return resolver, nil
		}
		if first == nil {
			first = resolver
		}
	}
	if first == nil {
		return nil, fmt.Errorf("read %s: %w", strings.Join(paths, ", "), fs.ErrNotExist)
	}
	return first, nil
}

func parse(content string) *podv1.Resolver {
	resolver := &podv1.Resolver{}
	for line := range strings.Lines(strings.TrimPrefix(content, "\ufeff")) {
		if comment := strings.IndexAny(line, "#;"); comment >= 0 {
			line = line[:comment]
		}
		fields := strings.Fields(strings.ToValidUTF8(line, "?"))
		if len(fields) < 2 {
			continue
		}
		switch values := fields[1:]; fields[0] {
		case "nameserver":
			// A guest has IPv4 only, and its loopback is not the host's.
			if server, err := netip.ParseAddr(values[0]); err == nil && server.Is4() && !server.IsLoopback() && !server.IsUnspecified() {
				resolver.Nameservers = append(resolver.Nameservers, server.String())
			}
		case "search", "domain":
			resolver.Searches = nil
			for _, domain := range values {
				if domain = strings.TrimSuffix(domain, "."); domain != "" {
					resolver.Searches = append(resolver.Searches, domain)
				}
			}
		case "options":
			resolver.Options = append(resolver.Options, values...)
		}
	}
	return resolver
}

// NeedsHost reports whether a pod's settings are incomplete without the host's.
func NeedsHost(pod *podv1.Resolver) bool {
	return pod != nil && (pod.InheritFromHost || pod.HostSearchesAfter != nil)
}

// Merge puts the host's settings before the pod's, or only its search domains where the pod says.
// An option of the pod replaces the host's.
func Merge(host, pod *podv1.Resolver) *podv1.Resolver {
	if pod.HostSearchesAfter != nil {
		first := pod.Searches[:min(int(*pod.HostSearchesAfter), len(pod.Searches))]
		host = &podv1.Resolver{Searches: slices.Concat(first, host.GetSearches())}
	}
	merged := &podv1.Resolver{
		Nameservers: distinct(slices.Concat(host.GetNameservers(), pod.GetNameservers()), maxNameservers),
		Searches:    distinct(slices.Concat(host.GetSearches(), pod.GetSearches()), maxSearches),
	}
	for _, option := range slices.Concat(host.GetOptions(), pod.GetOptions()) {
		merged.Options = slices.DeleteFunc(merged.Options, func(earlier string) bool { return optionName(earlier) == optionName(option) })
		merged.Options = append(merged.Options, option)
	}
	return merged
}

func optionName(option string) string {
	name, _, _ := strings.Cut(option, ":")
	return name
}

func distinct(values []string, limit int) []string {
	var kept []string
	for _, value := range values {
		if len(kept) < limit && !slices.Contains(kept, value) {
			kept = append(kept, value)
		}
	}
	return kept
}
