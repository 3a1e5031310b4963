package translate

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

const (
	maxLabelLength    = 63
	maxHostnameLength = 64
	maxNameservers    = 3
)

const hostsHeader = `# Kubernetes-managed hosts file.
127.0.0.1	localhost
::1	localhost ip6-localhost ip6-loopback
fe00::0	ip6-localnet
fe00::0	ip6-mcastprefix
fe00::1	ip6-allnodes
fe00::2	ip6-allrouters
`

func (t *translator) network() *podv1.Network {
	names := t.hostnames()
	hostname := names[len(names)-1]
	if ptr.Deref(t.pod.Spec.SetHostnameAsFQDN, false) {
		if len(names[0]) <= maxHostnameLength {
			hostname = names[0]
		} else {
			t.hold("FailedCreatePodSandBox", fmt.Sprintf("setHostnameAsFQDN needs a name of at most %d characters, and %s has %d",
				maxHostnameLength, names[0], len(names[0])))
		}
	}

	hosts := hostsHeader + hostsLine(t.placement.PodIP, names)
	if len(t.pod.Spec.HostAliases) > 0 {
		hosts += "\n# Entries added by HostAliases.\n"
	}
	for _, alias := range t.pod.Spec.HostAliases {
		hosts += hostsLine(alias.IP, alias.Hostnames)
	}
	return &podv1.Network{Address: t.placement.PodIP, Hostname: hostname, HostsFile: hosts, Resolver: t.resolver()}
}

func hostsLine(address string, names []string) string {
	return address + "\t" + strings.Join(names, "\t") + "\n"
}

// hostnames returns the pod's fully qualified name, if it has one, and then its short name.
func (t *translator) hostnames() []string {
	spec := &t.pod.Spec
	if override := ptr.Deref(spec.HostnameOverride, ""); override != "" {
		return []string{override}
	}
	short := cmp.Or(spec.Hostname, t.pod.Name)
	if len(short) > maxLabelLength {
		short = strings.TrimRight(short[:maxLabelLength], "-.")
	}
	if spec.Subdomain == "" {
		return []string{short}
	}
	return []string{fmt.Sprintf("%s.%s.%s.svc.%s", short, spec.Subdomain, t.pod.Namespace, t.cluster.Domain), short}
}

func (t *translator) resolver() *podv1.Resolver {
	out := &podv1.Resolver{}
	switch policy := t.pod.Spec.DNSPolicy; {
	case policy == corev1.DNSNone:
	case policy == corev1.DNSDefault:
		out.InheritFromHost = true
	case len(t.cluster.DNS) == 0:
		out.InheritFromHost = true
		t.warn("MissingClusterDNS", `The pool has no --cluster-dns, so the pod resolves names as its host does (dnsPolicy "Default")`)
	default:
		for _, address := range t.cluster.DNS {
			out.Nameservers = append(out.Nameservers, address.String())
		}
		if domain := t.cluster.Domain; domain != "" {
			out.Searches = []string{t.pod.Namespace + ".svc." + domain, "svc." + domain, domain}
		}
		out.Options, out.HostSearchesAfter = []string{"ndots:5"}, new(uint32(len(out.Searches)))
	}

	if config := t.pod.Spec.DNSConfig; config != nil {
		out.Nameservers = appendNew(out.Nameservers, config.Nameservers)
		out.Searches = appendNew(out.Searches, config.Searches)
		for _, option := range config.Options {
			out.Options = setOption(out.Options, option)
		}
	}
	if len(out.Nameservers) > maxNameservers {
		out.Nameservers = out.Nameservers[:maxNameservers]
		t.warn("DNSConfigForming", "Only the first three nameservers apply: "+strings.Join(out.Nameservers, " "))
	}
	return out
}

func appendNew(list, more []string) []string {
	for _, entry := range more {
		if !slices.Contains(list, entry) {
			list = append(list, entry)
		}
	}
	return list
}

func setOption(options []string, option corev1.PodDNSConfigOption) []string {
	options = slices.DeleteFunc(options, func(existing string) bool {
		name, _, _ := strings.Cut(existing, ":")
		return name == option.Name
	})
	if value := ptr.Deref(option.Value, ""); value != "" {
		return append(options, option.Name+":"+value)
	}
	return append(options, option.Name)
}
