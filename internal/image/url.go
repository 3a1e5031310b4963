package image

import (
	"archive/tar"
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"slices"
	"strings"

	"github.com/vmpool/vmpool/api/diskurl"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/image/rootfs"
)

// OwnRanges returns the addresses that mean the host itself or its link, and so no pod's business.
func OwnRanges(address netip.Addr) []netip.Prefix {
	ranges := []netip.Prefix{netip.PrefixFrom(address, address.BitLen())}
	// The last is where one cloud serves credentials over IPv6, which VMs do not have.
	for _, text := range []string{"0.0.0.0/8", "127.0.0.0/8", "::/127", "fe80::/10", "fd00:ec2::/32"} {
		ranges = append(ranges, netip.MustParsePrefix(text))
	}
	return ranges
}

// downloadID names a downloaded disk in the index. Nobody is granted it: only its URL leads to it.
func downloadID(reference string) string {
	return fmt.Sprintf("download.invalid/disk@sha256:%x", sha256.Sum256([]byte(reference)))
}

// pullURL makes an image of a downloaded disk, as if it had come in one. Its checksum leaves nothing
// for the pull policy Always to ask.
func (s *Store) pullURL(ctx context.Context, owner string, spec *podv1.Image) (*Image, error) {
	disk, err := diskurl.Parse(spec.Reference)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrInvalidName, err)
	}
	host, allowed := disk.URL.Hostname(), s.config.DiskURLHosts
	if len(allowed) > 0 && !slices.ContainsFunc(allowed, func(name string) bool { return strings.EqualFold(name, host) }) {
		return nil, fmt.Errorf("disks may not be downloaded from %.255s, only from %s", host, strings.Join(allowed, ", "))
	}
	id := downloadID(spec.Reference)
	defer s.await(id)()
	if image, err := s.pin(owner, spec.Reference, id); !errors.Is(err, errGone) {
		return image, err
	}
	if spec.PullPolicy == podv1.PullPolicy_PULL_POLICY_NEVER {
		return nil, fmt.Errorf("image %q %w", spec.Reference, ErrNeverPull)
	}
	_, _, err = s.builds.do(ctx, id, func(ctx context.Context) (struct{}, error) {
		return struct{}{}, s.build(ctx, id, func() (int64, error) { return s.downloadDisk(ctx, id, disk) })
	})
	if err != nil {
		return nil, fmt.Errorf("download the disk from %.255s: %w", host, err)
	}
	image, err := s.pin(owner, spec.Reference, id)
	if err == nil {
		image.Downloaded = true
	}
	return image, err
}

func (s *Store) downloadDisk(ctx context.Context, id string, disk diskurl.Disk) (size int64, err error) {
	body, err := s.registry.Download(ctx, disk.URL)
	if err != nil {
		return 0, err
	}
	defer body.Close()
	file, err := os.CreateTemp(s.path(scratchDir), "download")
	if err != nil {
		return 0, err
	}
	defer file.Close()
	if err := os.Remove(file.Name()); err != nil {
		return 0, err
	}
	hash := disk.NewHash()
	switch size, err = io.Copy(io.MultiWriter(file, hash), io.LimitReader(body, s.config.MaxImageBytes+1)); {
	case err != nil:
		return 0, err
	case size > s.config.MaxImageBytes:
		return 0, fmt.Errorf("%w: it passes the limit of %d bytes", rootfs.ErrTooLarge, s.config.MaxImageBytes)
	case !bytes.Equal(hash.Sum(nil), disk.Checksum):
		// The true checksum would tell the pod's owner of what only the host can reach.
		return 0, errors.New("what the server sent does not have the checksum")
	}
	var header bytes.Buffer
	if err := tar.NewWriter(&header).WriteHeader(&tar.Header{Name: rootfs.DiskDirectory + "/disk", Mode: 0o444, Size: size}); err != nil {
		return 0, err
	}
	return size, s.flatten(ctx, id, runConfig{}, func(tree *rootfs.Tree) error {
		defer file.Close() // The tree has a copy, and the disk is a third.
		const padding, trailer = 512, 1024
		return tree.Apply(ctx, io.MultiReader(&header, io.NewSectionReader(file, 0, size), bytes.NewReader(make([]byte, -size&(padding-1)+trailer))))
	})
}
