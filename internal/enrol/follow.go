package enrol

import (
	"crypto/tls"
	"errors"
	"os"
	"path/filepath"
	"sync"

	"github.com/vmpool/vmpool/internal/pki"
)

func identityDir(stateDir string) string { return filepath.Join(stateDir, "identity") }

// Joined reports whether a state directory holds credentials.
func Joined(stateDir string) bool {
	_, err := os.Stat(filepath.Join(identityDir(stateDir), credentialsFile))
	return err == nil
}

// Follow is for another process than hostd. It returns what reads the newest credentials that hostd
// has stored, or the last good ones.
func Follow(stateDir string) func() (*tls.Certificate, pki.Trust, error) {
	var (
		mu      sync.Mutex
		read    os.FileInfo
		own     *tls.Certificate
		trust   pki.Trust
		problem = errors.New("the host has yet to join its pool")
	)
	dir := identityDir(stateDir)
	return func() (*tls.Certificate, pki.Trust, error) {
		mu.Lock()
		defer mu.Unlock()
		file, err := os.Stat(filepath.Join(dir, credentialsFile))
		if err == nil && (read == nil || !os.SameFile(file, read) || !file.ModTime().Equal(read.ModTime())) {
			if stored, err := loadCredentials(dir); stored != nil {
				host, _ := pki.IdentityOf(stored.certificate)
				own, problem = stored.source()
				read, trust = file, pki.Trust{CA: stored.ca, Pool: host.Pool}
			} else if own == nil && err != nil {
				problem = err
			}
		}
		return own, trust, problem
	}
}
