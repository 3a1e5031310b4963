//go:build e2e

package e2e

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/stretchr/testify/require"
	authenticationv1 "k8s.io/api/authentication/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/internal/devcluster"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

// patient is for a command that should succeed, also on a machine so busy that a host falls silent.
var patient = "--patience=" + harness.Patience.String()

// A pluginUser runs `kubectl vmpool` through the real kubectl, in the test's namespace.
type pluginUser struct {
	e          *harness.Env
	kubeconfig string
	// bin has the plugin.
	bin string
}

func administrator(e *harness.Env) pluginUser {
	return pluginUser{e: e, kubeconfig: e.Dir.Kubeconfig(), bin: e.Dir.Clients()}
}

// poolUser has one of the chart's roles, "viewer" or "operator", and no other right.
func poolUser(e *harness.Env, pool, role string) pluginUser {
	if !e.Options().Helm {
		e.Apply(renderTemplate(e, "userroles.yaml", "--set=pool="+pool))
	}
	binding := e.Namespace + "-" + role
	e.Kubectl("create", "clusterrolebinding", binding, "--clusterrole="+api.NodeName(pool)+"-"+role, "--serviceaccount="+e.Namespace+":"+role)
	e.T.Cleanup(func() { e.Kubectl("delete", "clusterrolebinding", binding) })
	return newPluginUser(e, role, "list", "vmhosts.vmpool.io", "--all-namespaces")
}

// namespaceEditor has Kubernetes' role "edit" in the test's namespace, and no other right.
func namespaceEditor(e *harness.Env) pluginUser {
	e.Kubectl("create", "rolebinding", "editor", "--clusterrole=edit", "--serviceaccount="+e.Namespace+":editor")
	return newPluginUser(e, "editor", "create", "vmsnapshots.vmpool.io")
}

// newPluginUser logs in with the token of a new account, and returns once that has the given right.
func newPluginUser(e *harness.Env, account string, right ...string) pluginUser {
	e.Kubectl("create", "serviceaccount", account)
	token, err := e.Kube.CoreV1().ServiceAccounts(e.Namespace).CreateToken(e.T.Context(), account, &authenticationv1.TokenRequest{}, metav1.CreateOptions{})
	require.NoError(e.T, err)
	config, err := clientcmd.LoadFromFile(e.Dir.Kubeconfig())
	require.NoError(e.T, err)
	config.AuthInfos = map[string]*clientcmdapi.AuthInfo{config.Contexts[config.CurrentContext].AuthInfo: {Token: token.Status.Token}}
	user := administrator(e)
	user.kubeconfig = filepath.Join(e.T.TempDir(), "kubeconfig")
	require.NoError(e.T, clientcmd.WriteToFile(*config, user.kubeconfig))
	awaitOutput(e, "yes", append([]string{"--kubeconfig=" + user.kubeconfig, "auth", "can-i"}, right...)...)
	return user
}

func renderTemplate(e *harness.Env, name string, arguments ...string) string {
	return e.Helm(append([]string{
		"template", "release", e.Chart(), "--kube-version=1.34.0", "--set=image.registry=" + devcluster.Registry, "--show-only=templates/" + name,
	}, arguments...)...)
}

func (u pluginUser) kubectl(args ...string) *exec.Cmd {
	cmd := exec.Command(filepath.Join(u.e.Dir.Clients(), "kubectl"), args...)
	cmd.Env = slices.Concat(os.Environ(), u.e.Dir.ClientEnv(), []string{"KUBECONFIG=" + u.kubeconfig, "PATH=" + u.bin + ":/usr/bin:/bin"})
	return cmd
}

func (u pluginUser) command(args ...string) *exec.Cmd {
	return u.kubectl(slices.Concat([]string{"vmpool"}, args, []string{"--namespace=" + u.e.Namespace})...)
}

func (u pluginUser) run(args ...string) string {
	u.e.T.Helper()
	return u.e.Must(u.command(args...))
}

// refused returns the error of a command that has to fail.
func (u pluginUser) refused(args ...string) string {
	u.e.T.Helper()
	result := harness.Try(u.command(args...))
	require.Equal(u.e.T, 1, result.ExitCode, "kubectl vmpool %s\n%s%s", args, result.Stdout, result.Stderr)
	require.Empty(u.e.T, result.Stdout)
	_, message, _ := strings.Cut(result.Stderr, "error: ")
	return message
}

// interruptAt presses Ctrl-C once a command's progress has a text, and returns the progress and the error.
func (u pluginUser) interruptAt(text string, args ...string) string {
	u.e.T.Helper()
	cmd := u.command(append(args, "--timeout="+harness.Patience.String())...)
	stderr, err := cmd.StderrPipe()
	require.NoError(u.e.T, errors.Join(err, cmd.Start()))
	var printed string
	for lines := bufio.NewScanner(stderr); lines.Scan(); printed += lines.Text() + "\n" {
		if strings.Contains(lines.Text(), text) && !strings.Contains(printed, text) {
			_ = cmd.Process.Signal(os.Interrupt)
		}
	}
	require.EqualError(u.e.T, cmd.Wait(), "exit status 1", printed)
	require.Contains(u.e.T, printed, "interrupt")
	return printed
}

// awaitText runs a command until it prints a text, and returns all that it printed.
func (u pluginUser) awaitText(text string, args ...string) string {
	u.e.T.Helper()
	var result harness.Result
	u.e.Eventually(fmt.Sprintf("%q from kubectl vmpool %s", text, args), func() error {
		if result = harness.Try(u.command(args...)); result.Err == nil && !strings.Contains(result.Stdout, text) {
			return fmt.Errorf("it prints %s", result.Stdout)
		}
		return result.Err
	})
	return result.Stdout
}

// reportOf runs a command with -o json.
func reportOf[Report any](u pluginUser, args ...string) (report Report) {
	u.e.T.Helper()
	require.NoError(u.e.T, json.Unmarshal([]byte(u.run(append(args, "--output=json")...)), &report))
	return report
}
