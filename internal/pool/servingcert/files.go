package servingcert

import (
	"bytes"
	"context"
	"crypto/tls"
	"fmt"
	"slices"
	"time"

	"github.com/vmpool/vmpool/internal/ctxtime"
)

// reloadInterval polls, since a mounted Secret changes by a swap of links that no watch on the
// file itself would see.
const reloadInterval = 10 * time.Second

func (s *Source) followFiles(ctx context.Context) {
	for ctxtime.Sleep(ctx, reloadInterval) {
		if err := s.loadFiles(); err != nil {
			s.config.Logger.Warn("Keeping the serving certificate that was loaded before", "error", err)
		}
	}
}

func (s *Source) loadFiles() error {
	loaded, err := tls.LoadX509KeyPair(s.config.CertFile, s.config.KeyFile)
	if err != nil {
		return fmt.Errorf("load the serving certificate from %s and %s: %w", s.config.CertFile, s.config.KeyFile, err)
	}
	if old := s.current.Swap(&loaded); old != nil && slices.EqualFunc(old.Certificate, loaded.Certificate, bytes.Equal) {
		return nil
	}
	s.config.Logger.Info("Loaded the serving certificate", "file", s.config.CertFile, "expires", loaded.Leaf.NotAfter)
	if err := loaded.Leaf.VerifyHostname(s.config.Address.String()); err != nil {
		s.config.Logger.Warn("The serving certificate lacks this controller's address, so logs and exec will fail if the API server verifies kubelets",
			"address", s.config.Address)
	}
	return nil
}
