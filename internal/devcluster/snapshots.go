package devcluster

import (
	"context"
	"crypto/rand"
	"encoding/hex"
	"encoding/json"
	"errors"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vmpool/vmpool/internal/devcluster/dockerregistry"
)

const (
	// SnapshotRepository is in a real docker-registry, which asks for dockerregistry's account.
	SnapshotRepository = snapshotRegistry + "/snapshots"
	// SnapshotRegistryStorage is that registry's directory on the control plane.
	SnapshotRegistryStorage = "/var/lib/docker-registry"
	// SnapshotKeySecret holds the one snapshot key of all the cluster's pools.
	SnapshotKeySecret = "dev-snapshot-key"

	snapshotRegistry        = Registry + ":5000"
	snapshotRegistryAddress = hubAddress + ":5000"
	snapshotRegistrySecret  = "dev-snapshot-registry"
)

// SnapshotRegistryArgs are the controller's arguments for pushing to SnapshotRepository with the shared key.
func (c *Cluster) SnapshotRegistryArgs() []string {
	return []string{
		"--snapshot-registry=" + SnapshotRepository, "--snapshot-registry-secret=" + snapshotRegistrySecret,
		"--snapshot-registry-ca-file=" + c.Dir.CAFile(), "--snapshot-key-secret=" + SnapshotKeySecret,
	}
}

// startSnapshotRegistry runs the registry whether or not a pool uses it yet, so that one can be told to later.
func (c *Cluster) startSnapshotRegistry(ctx context.Context) error {
	if len(c.state.Options.Pools) == 0 {
		return nil
	}
	args, err := dockerregistry.Config{
		Address: snapshotRegistryAddress, Storage: SnapshotRegistryStorage, Certificate: c.Dir.pair("registry"), AllowDelete: true,
	}.Write(c.Dir.config("docker-registry"))
	if err != nil {
		return err
	}
	login, err := json.Marshal(values{"auths": values{snapshotRegistry: values{"username": dockerregistry.User, "password": dockerregistry.Password}}})
	if err != nil {
		return err
	}
	key := make([]byte, 32)
	rand.Read(key)
	return errors.Join(
		c.supervisor.AddService(ctx, ControlPlane, c.service("docker-registry", args...)),
		c.createSecret(ctx, snapshotRegistrySecret, corev1.SecretTypeDockerConfigJson, corev1.DockerConfigJsonKey, login),
		c.createSecret(ctx, SnapshotKeySecret, corev1.SecretTypeOpaque, "key", hex.AppendEncode(nil, key)),
		c.await(ctx, "the snapshot registry", func(ctx context.Context) error {
			conn, err := c.Dial(ctx, ControlPlane, "tcp", snapshotRegistryAddress)
			if err != nil {
				return err
			}
			return conn.Close()
		}),
	)
}

func (c *Cluster) createSecret(ctx context.Context, name string, kind corev1.SecretType, entry string, content []byte) error {
	secret := &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Name: name}, Type: kind, Data: map[string][]byte{entry: content}}
	_, err := c.Kube.CoreV1().Secrets(Namespace).Create(ctx, secret, metav1.CreateOptions{})
	return err
}
