package devcluster

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/vmpool/vmpool/api"
)

const (
	imageRepository = "vmpool"
	imageTag        = "dev"
	// reservedMilliCPU is what a host that is a node takes from its kubelet. Every node has the real
	// machine's few CPUs, so the rest of the offer is overcommit.
	reservedMilliCPU = 500
)

// installCharts pushes our images and installs a release for each pool.
func (c *Cluster) installCharts(ctx context.Context) error {
	c.say("Building and pushing the chart's images")
	push := exec.CommandContext(ctx, c.state.Programs["vmpool-build"], "images", "--insecure", "--registry="+c.state.Registry+"/"+imageRepository, "--tag="+imageTag)
	push.Dir = c.state.Checkout
	if output, err := push.CombinedOutput(); err != nil {
		return fmt.Errorf("vmpool-build images: %w\n%s", err, output)
	}
	for _, pool := range c.state.Options.Pools {
		c.say("Installing the chart for pool %s", pool)
		values, err := c.writeValues(pool)
		if err != nil {
			return err
		}
		if _, err := c.client(ctx, "helm", nil, "install", api.NodeName(pool), c.Chart(), "--namespace="+Namespace, "--values="+values); err != nil {
			return err
		}
	}
	return nil
}

// Values returns the file of chart values with which a pool was installed.
func (c *Cluster) Values(pool string) string {
	return c.Dir.config(api.NodeName(pool) + "-values.json")
}

func (c *Cluster) writeValues(pool string) (path string, err error) {
	registryCA, err := os.ReadFile(c.Dir.CAFile())
	if err != nil {
		return "", err
	}
	content, err := json.MarshalIndent(chartValues(c.state.Options, pool, string(registryCA)), "", "  ")
	if err != nil {
		return "", err
	}
	return c.Values(pool), os.WriteFile(c.Values(pool), content, 0o644)
}

// values is a tree of chart values.
type values map[string]any

func chartValues(options Options, pool, registryCA string) values {
	offered := resource.MustParse(options.HostCPU)
	reserved := min(reservedMilliCPU, offered.MilliValue())
	var env []corev1.EnvVar
	for _, variable := range proxyEnv {
		name, value, _ := strings.Cut(variable, "=")
		env = append(env, corev1.EnvVar{Name: name, Value: value})
	}
	controllerSettings := values{"podRange": options.PodRange(pool), "servingCsr": true, "approveServingCsr": true}
	controller := values{
		"replicas": options.Controllers,
		// Off the hosts, so that a host's failure is only that.
		"nodeSelector": values{corev1.LabelHostname: RealNode},
		"resources":    values{"requests": values{"cpu": "10m"}},
		"extraArgs":    append([]string{}, options.ControllerArgs...),
		"settings":     controllerSettings,
	}
	if options.SnapshotRegistry {
		controller["snapshotRegistryCA"] = registryCA
		maps.Copy(controllerSettings, values{
			"snapshotRegistry": SnapshotRepository, "snapshotRegistrySecret": snapshotRegistrySecret, "snapshotKeySecret": SnapshotKeySecret,
		})
	}
	return values{
		"pool":        pool,
		"image":       values{"registry": Registry + "/" + imageRepository, "tag": imageTag},
		"joinService": values{"type": corev1.ServiceTypeNodePort, "nodePort": options.joinNodePort(pool)},
		"controller":  controller,
		"hostd": values{
			"registryCA": registryCA,
			"extraEnv":   env,
			"extraArgs":  append([]string{}, options.HostdArgs...),
			"settings": values{
				"allowEmulation": true, "warmVms": warmVMs, "memory": options.HostMemory,
				"cpu": fmt.Sprintf("%dm", reserved), "cpuOvercommit": float64(offered.MilliValue()) / float64(reserved),
			},
		},
	}
}
