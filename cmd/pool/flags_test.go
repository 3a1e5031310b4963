package main

import (
	"io"
	"os"
	"path/filepath"
	"testing"

	"github.com/spf13/pflag"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/vmpool/vmpool/internal/pool"
)

const testKubeconfig = `
apiVersion: v1
kind: Config
current-context: c
clusters: [{name: c, cluster: {server: "https://cluster.invalid"}}]
contexts: [{name: c, context: {cluster: c, namespace: from-the-context}}]
`

func configure(t *testing.T, args ...string) (pool.Config, error) {
	kubeconfig := filepath.Join(t.TempDir(), "kubeconfig")
	require.NoError(t, os.WriteFile(kubeconfig, []byte(testKubeconfig), 0o600))
	var settings flags
	set := pflag.NewFlagSet("pool", pflag.ContinueOnError)
	settings.register(set)
	if err := set.Parse(append([]string{"--kubeconfig", kubeconfig, "--address=192.0.2.1"}, args...)); err != nil {
		return pool.Config{}, err
	}
	config, err := settings.resolve(io.Discard)
	if err != nil {
		return config, err
	}
	return config, config.Validate()
}

func TestTheDefaultsNeedOnlyAnAddress(t *testing.T) {
	config, err := configure(t, "--node-labels=a=1", "--node-labels=b=2", "--default-memory=1Gi")
	require.NoError(t, err)
	assert.Equal(t, "from-the-context", config.Namespace)
	assert.Equal(t, map[string]string{"a": "1", "b": "2"}, config.Node.Labels)
	assert.EqualValues(t, 1<<30, config.Sizing.DefaultMemoryBytes)
}

func TestABadSettingIsNamed(t *testing.T) {
	for flag, want := range map[string]string{
		"--address=":                       "--address: it is required",
		"--address=0.0.0.0":                "its own IP address",
		"--address=10.208.0.9":             "lies in the pod range",
		"--pool=My_Pool":                   `the pool's name "My_Pool"`,
		"--pod-range=10.0.0.1/16":          "did you mean 10.0.0.0/16",
		"--placement=random":               `--placement: unknown placement policy "random"`,
		"--orphan-policy=ignore":           `--orphan-policy: unknown orphan policy "ignore"`,
		"--cluster-dns=dns":                "--cluster-dns",
		"--overlay-vni=16777216":           "VNI must be from 1",
		"--kubelet-port=70000":             "--kubelet-port",
		"--host-lease-duration=5s":         "a host's lease must last",
		"--lease-duration=4500ms":          "whole number of seconds",
		"--default-memory=4GB":             "--default-memory",
		"--default-cpu=0":                  "above zero",
		"--snapshot-copies=0":              "at least 1 copy",
		"--snapshot-transfers=0":           "from 1 to 64",
		"--snapshot-namespace-quota=-1":    "must not be negative",
		"--snapshot-registry=snapshots":    "is not REGISTRY/REPOSITORY",
		"--snapshot-registry=a.test/b:tag": "is not REGISTRY/REPOSITORY",
		"--snapshot-registry-secret=login": "no repository",
		"--trace-endpoint=collector:4317":  "--trace-endpoint: write the collector's",
		"--trace-sample-ratio=10":          "--trace-sample-ratio: write a share from 0 to 1",
		"--pprof-address=6060":             "--pprof-address: write IP:PORT",
		"--log-format=xml":                 "--log-format",
		"--kubeconfig=/missing":            "--kubeconfig",
	} {
		_, err := configure(t, flag)
		assert.ErrorContains(t, err, want, flag)
	}
}

func TestEveryFlagIsInTheManual(t *testing.T) {
	manual, err := os.ReadFile("../../docs/controller.md")
	require.NoError(t, err)
	rootCommand().Flags().VisitAll(func(flag *pflag.Flag) { assert.Contains(t, string(manual), "`--"+flag.Name+"`") })
}
