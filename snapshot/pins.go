package snapshot

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

var pinName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._:-]{0,199}$`)

// Pin keeps a manifest's closure in the store, across restarts.
type Pin struct {
	Name     string
	Manifest Digest
	// Note is what the caller wanted kept with it.
	Note []byte
	// Err is why the pin's file can't be read. Only Name is set then.
	Err error
}

type pinRecord struct {
	Version  int    `json:"version"`
	Manifest string `json:"manifest"`
	Note     []byte `json:"note,omitempty"`
}

func checkPinName(name string) error {
	if !pinName.MatchString(name) {
		return invalid("pin name", "%.80q does not match %s", name, pinName)
	}
	return nil
}

// Pin durably pins a manifest that is in the store, in place of any pin of that name. A name has
// up to 200 letters, digits and ".-_:", and starts with a letter or digit.
func (s *Store) Pin(name string, d Digest, note []byte) error {
	if err := checkPinName(name); err != nil {
		return err
	}
	record, err := json.Marshal(pinRecord{Version, d.String(), note})
	if err != nil {
		return err
	}
	s.roots.RLock()
	defer s.roots.RUnlock()
	if _, err := s.Manifest(d); err != nil {
		return fmt.Errorf("pin %s: %w", name, err)
	}
	// Whoever wrote the manifest may have been killed before this step.
	if err := s.syncDir(manifestsDir); err != nil {
		return fmt.Errorf("pin %s: %w", name, err)
	}
	s.pinning.Lock()
	defer s.pinning.Unlock()
	if err := s.checkNotNewer(name); err != nil {
		return fmt.Errorf("pin %s: %w", name, err)
	}
	if err := s.replace(filepath.Join(s.dir, pinsDir, name), record); err != nil {
		return fmt.Errorf("pin %s: %w", name, err)
	}
	s.locked(func() { s.pins[name] = Pin{Name: name, Manifest: d, Note: bytes.Clone(note)} })
	return s.syncDir(pinsDir)
}

// Unpin durably removes a pin, if there is one. It works on a full disk.
func (s *Store) Unpin(name string) error {
	if err := checkPinName(name); err != nil {
		return err
	}
	s.roots.RLock()
	defer s.roots.RUnlock()
	s.pinning.Lock()
	defer s.pinning.Unlock()
	if err := s.checkNotNewer(name); err != nil {
		return fmt.Errorf("unpin %s: %w", name, err)
	}
	if err := s.disk.remove(filepath.Join(s.dir, pinsDir, name)); err != nil {
		return fmt.Errorf("unpin %s: %w", name, err)
	}
	s.locked(func() { delete(s.pins, name) })
	return s.syncDir(pinsDir)
}

// checkNotNewer keeps a later release's pin from being replaced or removed.
func (s *Store) checkNotNewer(name string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.pins[name].Err; errors.Is(err, ErrNewerVersion) {
		return err
	}
	return nil
}

// Pins returns the pins, by name.
func (s *Store) Pins() []Pin {
	s.mu.Lock()
	defer s.mu.Unlock()
	pins := make([]Pin, 0, len(s.pins))
	for _, pin := range s.pins {
		pin.Note = bytes.Clone(pin.Note)
		pins = append(pins, pin)
	}
	slices.SortFunc(pins, func(a, b Pin) int { return strings.Compare(a.Name, b.Name) })
	return pins
}

func (s *Store) loadPins() error {
	entries, err := os.ReadDir(filepath.Join(s.dir, pinsDir))
	for _, entry := range entries {
		if name := entry.Name(); pinName.MatchString(name) {
			pin := Pin{Name: name}
			pin.Manifest, pin.Note, pin.Err = readPin(filepath.Join(s.dir, pinsDir, name))
			s.pins[name] = pin
		}
	}
	return err
}

func readPin(path string) (Digest, []byte, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return Digest{}, nil, err
	}
	var record pinRecord
	err = json.Unmarshal(text, &record)
	if record.Version > Version {
		return Digest{}, nil, fmt.Errorf("the pin was %w: its format is version %d", ErrNewerVersion, record.Version)
	}
	var d Digest
	if err == nil {
		d, err = ParseDigest(record.Manifest)
	}
	if err != nil {
		return Digest{}, nil, fmt.Errorf("%w: the pin's file: %w", ErrDamaged, err)
	}
	return d, record.Note, nil
}
