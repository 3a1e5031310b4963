package programs

import (
	"fmt"
	"runtime"

	"k8s.io/apimachinery/pkg/util/version"
)

// The releases that are fetched.
const (
	KubernetesVersion = "1.34.3"
	etcdVersion       = "3.6.5"
	helmVersion       = "3.19.0"
	coreDNSVersion    = "1.12.1"
)

// A Program is one that the dev cluster needs, and the ways to get it.
type Program struct {
	Name        string
	versionArgs []string
	// oldest is the first version that will do, and tooNew, if set, the first that won't.
	oldest, tooNew *version.Version
	condaPackage   string
	release        release
}

// A release is a download from a program's makers.
type release struct {
	url string
	// sumURL has the file's SHA-256, alone or in the format of sha256sum.
	sumURL string
	// member is the program's path, if the file is a gzipped tar archive.
	member string
}

// The programs.
var (
	APIServer         = kubernetes("kube-apiserver", "server")
	ControllerManager = kubernetes("kube-controller-manager", "server")
	Scheduler         = kubernetes("kube-scheduler", "server")
	Kubelet           = kubernetes("kubelet", "node")
	KubeProxy         = kubernetes("kube-proxy", "node")
	Kubectl           = kubectl()
	Etcd              = etcd()
	Helm              = helm()
	CoreDNS           = coreDNS()
)

// kubernetes asks for one minor version, which keeps any mix of sources within the skew policy.
func kubernetes(name, condaSuffix string) Program {
	pinned := version.MustParseGeneric(KubernetesVersion)
	url := fmt.Sprintf("https://dl.k8s.io/release/v%s/bin/linux/%s/%s", KubernetesVersion, runtime.GOARCH, name)
	return Program{
		Name: name, versionArgs: []string{"--version"},
		oldest: version.MajorMinor(pinned.Major(), pinned.Minor()), tooNew: version.MajorMinor(pinned.Major(), pinned.Minor()+1),
		condaPackage: "kubernetes-" + condaSuffix + "=" + KubernetesVersion,
		release:      release{url: url, sumURL: url + ".sha256"},
	}
}

func kubectl() Program {
	program := kubernetes("kubectl", "client")
	program.versionArgs = []string{"version", "--client"}
	program.oldest, program.tooNew = program.oldest.SubtractMinor(1), program.tooNew.AddMinor(1)
	return program
}

func etcd() Program {
	base := "https://github.com/etcd-io/etcd/releases/download/v" + etcdVersion
	archive := fmt.Sprintf("etcd-v%s-linux-%s", etcdVersion, runtime.GOARCH)
	return Program{
		Name: "etcd", versionArgs: []string{"--version"}, oldest: version.MustParseGeneric("3.4.16"), condaPackage: "etcd>=3.4.16",
		release: release{url: base + "/" + archive + ".tar.gz", sumURL: base + "/SHA256SUMS", member: archive + "/etcd"},
	}
}

func helm() Program {
	url := fmt.Sprintf("https://get.helm.sh/helm-v%s-linux-%s.tar.gz", helmVersion, runtime.GOARCH)
	return Program{
		Name: "helm", versionArgs: []string{"version", "--short"}, oldest: version.MajorMinor(3, 14), condaPackage: "kubernetes-helm>=3.14",
		release: release{url: url, sumURL: url + ".sha256sum", member: "linux-" + runtime.GOARCH + "/helm"},
	}
}

func coreDNS() Program {
	url := fmt.Sprintf("https://github.com/coredns/coredns/releases/download/v%[1]s/coredns_%[1]s_linux_%s.tgz", coreDNSVersion, runtime.GOARCH)
	return Program{
		Name: "coredns", versionArgs: []string{"-version"}, oldest: version.MustParseGeneric("1.8.4"), condaPackage: "coredns>=1.8.4",
		release: release{url: url, sumURL: url + ".sha256", member: "coredns"},
	}
}
