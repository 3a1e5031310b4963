//go:build e2e

package e2e

import (
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/internal/devcluster"
	"github.com/vmpool/vmpool/internal/devcluster/images"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

const (
	probeImage = devcluster.Registry + "/netprobe:1"
	// cutOff is the expected answer of a target that must not answer.
	cutOff = "error:"
)

// netLab runs netprobe in pods and on machines of one cluster.
type netLab struct {
	*harness.Env
	program string
}

// A prober is a pod, or with no namespace a machine.
type prober struct{ namespace, name, address string }

func newNetLab(e *harness.Env) *netLab {
	lab := &netLab{Env: e, program: filepath.Join(string(e.Dir), "config", "netprobe")}
	build := exec.Command("go", "build", "-ldflags=-s -w", "-o", lab.program, "./netprobe")
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	e.Must(build)
	program, err := os.ReadFile(lab.program)
	require.NoError(e.T, err)
	busybox, err := images.Busybox(e.T.Context())
	require.NoError(e.T, err)
	image, err := images.Extend(busybox, nil, images.File{Path: "bin/netprobe", Content: program})
	require.NoError(e.T, err)
	require.NoError(e.T, e.Push(e.T.Context(), probeImage, image))
	return lab
}

func (l *netLab) run(name string, test func(l *netLab)) {
	l.T.Run(name, func(t *testing.T) { test(&netLab{Env: l.For(t), program: l.program}) })
}

// probePod answers on ports 80, 81 and 82. The second is called "named".
func probePod(name string) *corev1.Pod {
	pod := harness.Untargeted(harness.Pod(name, "exec netprobe serve "+name+" 80 81 82"))
	pod.Labels = map[string]string{"name": name}
	container := &pod.Spec.Containers[0]
	container.Image = probeImage
	container.Resources.Requests = corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("10m")}
	container.Ports = []corev1.ContainerPort{{Name: "named", ContainerPort: 81}}
	return pod
}

func vmProbe(name, pool, hostSelector string) *corev1.Pod {
	pod := harness.OnPool(probePod(name), pool)
	pod.Annotations = map[string]string{api.AnnotationHostSelector: hostSelector}
	return pod
}

func ordinaryProbe(name, node string) *corev1.Pod {
	pod := probePod(name)
	pod.Spec.NodeName = node
	return pod
}

// listening returns a created pod once it answers.
func (l *netLab) listening(namespace, name string) prober {
	l.T.Helper()
	pod := l.In(namespace).WaitReady(name)
	l.In(namespace).WaitLog(name, "listening")
	return prober{namespace, name, pod.Status.PodIP}
}

func (l *netLab) machine(name string) prober {
	machine, err := l.Machine(l.T.Context(), name)
	require.NoError(l.T, err)
	return prober{name: name, address: machine.Address.String()}
}

// serveOn runs a server on a machine until the test ends.
func (l *netLab) serveOn(machine prober, port string) {
	server := l.CommandOn(machine.name, l.program, "serve", machine.name, port)
	output, err := server.StdoutPipe()
	require.NoError(l.T, err)
	require.NoError(l.T, server.Start())
	l.T.Cleanup(func() { _, _ = server.Process.Kill(), server.Wait() })
	_, err = output.Read(make([]byte, 1))
	require.NoError(l.T, err, "the server on %s", machine.name)
}

func (l *netLab) ask(from prober, seconds string, targets ...string) map[string]string {
	l.T.Helper()
	args := append([]string{"ask", seconds}, targets...)
	var output string
	if from.namespace == "" {
		output = l.On(from.name, append([]string{l.program}, args...)...)
	} else {
		output = l.In(from.namespace).Kubectl(append([]string{"exec", from.name, "--", "netprobe"}, args...)...)
	}
	var answers map[string]string
	require.NoError(l.T, json.Unmarshal([]byte(output), &answers), output)
	return answers
}

// expectations maps targets to their answers. An answer that ends in a space or colon is a prefix.
type expectations map[string]string

func (x expectations) both(address, answer string) expectations {
	x["tcp/"+address], x["udp/"+address] = answer, answer
	return x
}

func (x expectations) check(answers map[string]string) (wrong []string) {
	for target, got := range answers {
		want := x[target]
		isPrefix := strings.HasSuffix(want, " ") || strings.HasSuffix(want, ":")
		if got != want && (!isPrefix || !strings.HasPrefix(got, want)) {
			wrong = append(wrong, fmt.Sprintf("%s: got %q, want %q", target, got, want))
		}
	}
	slices.Sort(wrong)
	return wrong
}

// expect waits until one round of questions gets all the expected answers. Since those that must
// be answered are in the same round, silence from the others is not for lack of time.
func (l *netLab) expect(from prober, want expectations) {
	l.T.Helper()
	seconds := "10"
	if slices.Contains(slices.Collect(maps.Values(want)), cutOff) {
		seconds = "2"
	}
	l.Eventually("the answers to "+from.name, func() error {
		if wrong := want.check(l.ask(from, seconds, slices.Collect(maps.Keys(want))...)); len(wrong) > 0 {
			l.T.Logf("not yet, from %s:\n%s", from.name, strings.Join(wrong, "\n"))
			return fmt.Errorf("\n%s", strings.Join(wrong, "\n"))
		}
		return nil
	})
}

// expose makes a NodePort Service for one pod, and returns its cluster address and node port.
func (l *netLab) expose(name string) (address, nodePort string) {
	l.Apply(fmt.Sprintf(`---
{apiVersion: v1, kind: Service, metadata: {name: %[1]s}, spec: {type: NodePort, selector: {name: %[1]s}, ports: [
  {name: tcp, port: 8080, targetPort: 80}, {name: udp, port: 8080, targetPort: 80, protocol: UDP}]}}`, name))
	address, nodePort, _ = strings.Cut(l.Kubectl("get", "service", name, "--output=jsonpath={.spec.clusterIP}:8080 {.spec.ports[0].nodePort}"), " ")
	// The cluster picks a number for each protocol, and the tests want one for both.
	l.Kubectl("patch", "service", name, "--type=json", `--patch=[{"op": "replace", "path": "/spec/ports/1/nodePort", "value": `+nodePort+`}]`)
	return address, nodePort
}
