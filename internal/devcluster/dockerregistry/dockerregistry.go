// Package dockerregistry sets up Debian's docker-registry with TLS and a password.
package dockerregistry

import (
	"context"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"

	"github.com/vmpool/vmpool/internal/debs"
	"github.com/vmpool/vmpool/internal/devcluster/certs"
)

// The one account. It is there to make clients log in, and protects nothing.
const (
	User     = "vmpool"
	Password = "dev-password"
	// passwordHash is bcrypt at its lowest cost, which the registry pays on every request.
	passwordHash = "$2a$04$vmpoolDevClusterSalt0OqF9MZb3U63s3o4IVbph0inJTZTpnxmq"
)

// Find returns the program's path, and unpacks its package first if need be.
func Find(ctx context.Context) (string, error) {
	root, err := debs.Unpack(ctx, "docker-registry")
	if err != nil {
		return "", err
	}
	return filepath.Join(root, "usr/bin/docker-registry"), nil
}

// Config says where a registry listens and keeps its data.
type Config struct {
	Address     string
	Storage     string
	Certificate certs.Pair
	AllowDelete bool
}

// Write stores the configuration in files whose paths start with prefix, and returns the program's arguments.
func (c Config) Write(prefix string) ([]string, error) {
	type section map[string]any
	configFile, passwordFile := prefix+".json", prefix+".htpasswd"
	content, err := json.MarshalIndent(section{
		"version": "0.1",
		"log":     section{"level": "info", "accesslog": section{"disabled": true}},
		"storage": section{"filesystem": section{"rootdirectory": c.Storage}, "delete": section{"enabled": c.AllowDelete}},
		"auth":    section{"htpasswd": section{"realm": "vmpool", "path": passwordFile}},
		"http": section{
			"addr": c.Address, "secret": Password,
			"tls": section{"certificate": c.Certificate.Cert(), "key": c.Certificate.Key()},
		},
	}, "", "  ")
	if err != nil {
		return nil, err
	}
	return []string{"serve", configFile}, errors.Join(
		os.WriteFile(configFile, content, 0o644),
		os.WriteFile(passwordFile, []byte(User+":"+passwordHash+"\n"), 0o644),
	)
}
