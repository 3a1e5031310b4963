package programs

import (
	"archive/tar"
	"compress/gzip"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path"
	"path/filepath"
	"strings"
)

func (f Finder) download(ctx context.Context, prefix string, programs []Program) error {
	if err := os.MkdirAll(filepath.Join(prefix, "bin"), 0o755); err != nil {
		return err
	}
	for _, program := range programs {
		fmt.Fprintf(f.Progress, "Downloading %s\n", program.release.url)
		if err := program.release.save(ctx, filepath.Join(prefix, "bin", program.Name)); err != nil {
			return fmt.Errorf("download %s: %w (or put it, or micromamba, on PATH)", program.Name, err)
		}
	}
	return nil
}

// save writes the program to target. Nothing is unpacked before its sum is found right.
func (r release) save(ctx context.Context, target string) error {
	var sums strings.Builder
	if err := get(ctx, r.sumURL, &sums); err != nil {
		return err
	}
	published, found := findSum(sums.String(), path.Base(r.url))
	if !found {
		return fmt.Errorf("%s has no SHA-256 for %s", r.sumURL, path.Base(r.url))
	}
	file, err := os.Create(target + ".download")
	if err != nil {
		return err
	}
	defer file.Close()
	hash := sha256.New()
	if err := get(ctx, r.url, io.MultiWriter(file, hash)); err != nil {
		return err
	}
	if got := hex.EncodeToString(hash.Sum(nil)); !strings.EqualFold(got, published) {
		return fmt.Errorf("%s has the SHA-256 %s, but %s is published", r.url, got, published)
	}
	if _, err := file.Seek(0, io.SeekStart); err != nil {
		return err
	}
	var content io.Reader = file
	if r.member != "" {
		if content, err = openMember(file, r.member); err != nil {
			return fmt.Errorf("find %s in %s: %w", r.member, r.url, err)
		}
	}
	program, err := os.OpenFile(target, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o755)
	if err != nil {
		return err
	}
	_, err = io.Copy(program, content)
	return errors.Join(err, program.Sync(), program.Close())
}

func findSum(sums, name string) (sum string, found bool) {
	if alone := strings.Fields(sums); len(alone) == 1 {
		return alone[0], true
	}
	for line := range strings.Lines(sums) {
		if fields := strings.Fields(line); len(fields) == 2 && path.Base(strings.TrimPrefix(fields[1], "*")) == name {
			return fields[0], true
		}
	}
	return "", false
}

func openMember(archive io.Reader, member string) (io.Reader, error) {
	unzipped, err := gzip.NewReader(archive)
	if err != nil {
		return nil, err
	}
	for entries := tar.NewReader(unzipped); ; {
		header, err := entries.Next()
		if err != nil {
			return nil, err
		}
		if path.Clean(header.Name) == member {
			return entries, nil
		}
	}
}

func get(ctx context.Context, url string, to io.Writer) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return err
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("%s answered %s", url, response.Status)
	}
	_, err = io.Copy(to, response.Body)
	return err
}
