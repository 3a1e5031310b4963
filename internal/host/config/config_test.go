package config

import (
	"encoding/binary"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"unicode/utf16"

	"github.com/spf13/pflag"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const sample = `# A host.
pool: batch
controllers:
  - 192.0.2.1:7444
  - pool.example.com:7444
labels:
  zone: a
  rack: 07
memory: 1.5Gi
cpu: 2.5
allow-emulation: yes
blocked-ranges: []
`

func load(t *testing.T, file string, env map[string]string, args ...string) (*Settings, error) {
	path := filepath.Join(t.TempDir(), "hostd.yaml")
	require.NoError(t, os.WriteFile(path, []byte(file), 0o600))
	s := New()
	require.NoError(t, s.Flags().Parse(append(args, "--config", path, "--name", "host-1")))
	return s, s.Load(func(name string) (string, bool) { value, set := env[name]; return value, set })
}

func TestAFileReadsTheSameHoweverItWasSaved(t *testing.T) {
	windows := strings.ReplaceAll(sample, "\n", "\r\n")
	wide, err := binary.Append(nil, binary.LittleEndian, utf16.Encode([]rune("\ufeff"+windows)))
	require.NoError(t, err)
	for _, file := range []string{sample, windows, "\ufeff" + windows, string(wide), "---\n" + sample + "---\n", strings.ReplaceAll(sample, " ", "\u00a0")} {
		s, err := load(t, file, nil)
		require.NoError(t, err)
		assert.Equal(t, "batch", s.Pool)
		assert.Equal(t, []string{"192.0.2.1:7444", "pool.example.com:7444"}, s.Controllers)
		assert.Equal(t, map[string]string{"zone": "a", "rack": "07"}, s.Labels)
		assert.EqualValues(t, 1536<<20, s.Capacity.Memory.Fixed)
		assert.EqualValues(t, 2500, s.Capacity.CPU.Fixed)
		assert.True(t, s.VMs.AllowEmulation)
		assert.Empty(t, s.Network.BlockedRanges)
	}
}

func TestDefaults(t *testing.T) {
	s, err := load(t, "# nothing\n", nil)
	require.NoError(t, err)
	assert.Equal(t, "default", s.Pool)
	assert.Equal(t, "/var/log/containers", s.Logs.LinkDir)
	assert.False(t, s.VMs.AllowEmulation)
	assert.Empty(t, s.Tracing.Endpoint)
	assert.False(t, s.PprofAddress.IsValid())
	assert.NotEmpty(t, s.Network.BlockedRanges)
}

func TestFlagsOverrideVariablesWhichOverrideTheFile(t *testing.T) {
	s, err := load(t, sample, map[string]string{"VMPOOL_POOL": "env", "VMPOOL_CPU": "500m", "VMPOOL_CONTROLLERS": "a:1, b:2", "VMPOOL_MEMORY": ""}, "--pool=flag", "--labels=x=y")
	require.NoError(t, err)
	assert.Equal(t, "flag", s.Pool)
	assert.Equal(t, map[string]string{"x": "y"}, s.Labels)
	assert.EqualValues(t, 500, s.Capacity.CPU.Fixed)
	assert.Equal(t, []string{"a:1", "b:2"}, s.Controllers)
	assert.EqualValues(t, 1536<<20, s.Capacity.Memory.Fixed)
}

func TestAMistakeNamesItsLineAndTheFix(t *testing.T) {
	for file, want := range map[string]string{
		"pool: a\r\nmemory: 4GB":         `line 2: memory: "4GB": write 4Gi (powers of 1024) or 4G (powers of 1000)`,
		"memory: 4 GiB":                  "write 4Gi",
		"memory: 512m":                   "write 512Mi",
		"memory: 4096":                   "write at least 64Mi, with its unit",
		"memory: 1,5Gi":                  "such as 512Mi or 1.5Gi",
		"memory: 99999999Pi":             "too large",
		"memory: [4Gi]":                  `write it as "memory: SIZE"`,
		"cpu: 4 cores":                   "such as 4 or 1.5",
		"cpu-overcommit: NaN":            "write a factor",
		"\n\nstateDir: /x":               `line 3: unknown key "stateDir": did you mean "state-dir"?`,
		"memroy: 4Gi":                    `did you mean "memory"?`,
		"colour: blue":                   "`hostd --help`",
		"cpu: 1\ncpu: 2":                 "line 2: cpu is also set on line 1",
		"controllers:\n- a:1\n- b":       `line 3: controllers: "b": write host:port`,
		"labels:\n  zone: two words":     "line 2: labels",
		"pool:\ncpu: 1":                  "line 1: pool has no value",
		"```yaml\ncpu: 1":                "line 1: found",
		"pool:a":                         "line 1: write each setting as",
		"labels:\n\tzone: a":             "line 2",
		"cpu: 1\n---\ncpu: 2":            "line 3: a second document",
		"name: Not_A_Name":               "line 1: name",
		"address: ::1":                   "IPv4",
		"trace-endpoint: collector:4317": "http://HOST:PORT",
		"trace-sample-ratio: 50%":        "write a share from 0 to 1",
		"pprof-address: localhost":       "write IP:PORT",
		"api-port: 7947":                 "must differ",
		"keeper-port: 7443":              "must differ",
		"image-gc-low-percent: 90":       "may not be above",
		"log-max-files: 1\ncold-boot: 2": `line 2: cold-boot: "2": write true or false`,
	} {
		_, err := load(t, file, nil)
		assert.ErrorContains(t, err, want, file)
	}
	_, err := load(t, "", map[string]string{"VMPOOL_DISK": "1TB"})
	assert.ErrorContains(t, err, `VMPOOL_DISK="1TB": write 1Ti`)
}

func TestEverySettingIsDocumented(t *testing.T) {
	manual, err := os.ReadFile("../../../docs/hosts.md")
	require.NoError(t, err)
	New().Flags().VisitAll(func(flag *pflag.Flag) {
		assert.True(t, strings.Contains(string(manual), "`"+flag.Name+"`"), "docs/hosts.md lacks %s", flag.Name)
	})
}
