// Package diskurl reads the image of a full VM that is given as URL@sha256:HEX or URL@sha512:HEX.
package diskurl

import (
	"crypto/sha256"
	"crypto/sha512"
	"encoding/hex"
	"errors"
	"fmt"
	"hash"
	"net/url"
	"strings"
)

// Disk is where a disk is, and what it must hash to.
type Disk struct {
	URL      *url.URL
	NewHash  func() hash.Hash
	Checksum []byte
}

var hashes = map[string]func() hash.Hash{"sha256": sha256.New, "sha512": sha512.New}

// Is reports whether an image is meant as a URL. No name in a registry looks like one.
func Is(image string) bool { return strings.Contains(image, "://") }

// Parse says what is wrong with an image that is meant as a URL.
func Parse(image string) (Disk, error) {
	at := strings.LastIndexByte(image, '@')
	algorithm, digits, _ := strings.Cut(image[at+1:], ":")
	newHash := hashes[strings.ToLower(algorithm)]
	if at < 0 || newHash == nil {
		return Disk{}, errors.New("a disk's URL must end in its checksum, as @sha256:HEX or @sha512:HEX")
	}
	checksum, err := hex.DecodeString(digits)
	if size := newHash().Size(); err != nil || len(checksum) != size {
		return Disk{}, fmt.Errorf("a %s checksum has %d hexadecimal digits", algorithm, 2*size)
	}
	address, err := url.Parse(image[:at])
	switch {
	case err != nil || address.Scheme != "https" && address.Scheme != "http" || address.Hostname() == "":
		return Disk{}, errors.New("a disk's URL must begin with https:// or http://, and a host")
	case address.User != nil:
		return Disk{}, errors.New("a disk's URL must not hold a password, which all who see the pod could read")
	}
	return Disk{URL: address, NewHash: newHash, Checksum: checksum}, nil
}
