package server

import (
	"context"
	"crypto/x509"
	"fmt"
	"os"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	coreinformers "k8s.io/client-go/informers/core/v1"
	"k8s.io/client-go/tools/cache"
	certutil "k8s.io/client-go/util/cert"
)

// The API server publishes its client CAs here.
const (
	clientCAConfigMap = "extension-apiserver-authentication"
	clientCAKey       = "client-ca-file"
	clientCAWait      = 10 * time.Second
)

// clientCAs follows the authorities of client certificates, in a file or in the cluster.
type clientCAs struct {
	config Config
	// informer is nil when the authorities come from a file.
	informer cache.SharedIndexInformer

	mu   sync.Mutex
	pem  string
	pool *x509.CertPool
}

func newClientCAs(config Config) (*clientCAs, error) {
	c := &clientCAs{config: config}
	if config.ClientCAFile != "" {
		if err := c.refresh(); err != nil {
			return nil, fmt.Errorf("load the client CA file %s: %w", config.ClientCAFile, err)
		}
		return c, nil
	}
	c.informer = coreinformers.NewFilteredConfigMapInformer(config.Client, metav1.NamespaceSystem, 0, nil, func(options *metav1.ListOptions) {
		options.FieldSelector = fields.OneTermEqualSelector(metav1.ObjectNameField, clientCAConfigMap).String()
	})
	return c, nil
}

// start waits a little for the cluster's authorities, so that the first callers are not refused.
func (c *clientCAs) start(ctx context.Context) {
	if c.informer == nil {
		return
	}
	go c.informer.RunWithContext(ctx)
	waiting, cancel := context.WithTimeout(ctx, clientCAWait)
	defer cancel()
	cache.WaitForCacheSync(waiting.Done(), c.informer.HasSynced)
}

func (c *clientCAs) read() (string, error) {
	if c.informer == nil {
		content, err := os.ReadFile(c.config.ClientCAFile)
		return string(content), err
	}
	name := metav1.NamespaceSystem + "/" + clientCAConfigMap
	item, _, err := c.informer.GetStore().GetByKey(name)
	if configMap, ok := item.(*corev1.ConfigMap); err == nil && ok && configMap.Data[clientCAKey] != "" {
		return configMap.Data[clientCAKey], nil
	}
	return "", fmt.Errorf("no %s in the ConfigMap %s; set --client-ca-file", clientCAKey, name)
}

// refresh keeps the last good authorities when the new ones cannot be read.
func (c *clientCAs) refresh() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	pem, err := c.read()
	if err != nil || c.pool != nil && pem == c.pem {
		return err
	}
	pool, err := certutil.NewPoolFromBytes([]byte(pem))
	if err != nil {
		return err
	}
	c.pem, c.pool = pem, pool
	return nil
}

// verifyOptions reports false while there are no authorities: nil roots would mean the system's.
func (c *clientCAs) verifyOptions() (x509.VerifyOptions, bool) {
	if err := c.refresh(); err != nil {
		c.config.Logger.Warn("Cannot load the CAs of client certificates", "error", err)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return x509.VerifyOptions{Roots: c.pool, KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}}, c.pool != nil
}
