package snapshot

import (
	"errors"
	"fmt"
	"io/fs"
	"math"
	"slices"
	"strings"
	"unicode"

	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
)

const (
	maxFileSize   = math.MaxUint32 * PageSize
	maxNameLength = 1024
	digestSize    = len(Digest{})
	// runFields is how many numbers of File.runs make one run.
	runFields = 4
)

// FileRef names a file in the store. The zero value names none.
type FileRef struct {
	Manifest Digest
	Name     string
}

func checkNameAndSize(name string, size int64) error {
	if len(name) > maxNameLength || name == "." || !fs.ValidPath(name) || strings.ContainsFunc(name, unicode.IsControl) {
		return fmt.Errorf("the name is not a plain relative path of at most %d bytes", maxNameLength)
	}
	if size < 0 || size > maxFileSize {
		return fmt.Errorf("the size %d is not between 0 and %d", size, int64(maxFileSize))
	}
	return nil
}

func checkFile(f *snapshotv1.File) error {
	if err := checkNameAndSize(f.GetName(), f.GetSize()); err != nil {
		return err
	}
	if len(f.ChunkDigests) != len(f.ChunkPages)*digestSize {
		return fmt.Errorf("%d bytes of digests for %d chunks", len(f.ChunkDigests), len(f.ChunkPages))
	}
	for i, pages := range f.ChunkPages {
		if pages == 0 || pages > chunkPages {
			return fmt.Errorf("chunk %d has %d pages, not 1 to %d", i+1, pages, chunkPages)
		}
	}
	if len(f.Runs)%runFields != 0 {
		return errors.New("the last run is cut short")
	}
	used := make([]bool, len(f.ChunkPages))
	var end int64
	for r := range slices.Chunk(f.Runs, runFields) {
		start, pages, number, at := end+int64(r[0]), int64(r[1]), int64(r[2]), int64(r[3])
		end = start + pages
		switch {
		case pages == 0:
			return fmt.Errorf("the run at page %d is empty", start)
		case end > pagesIn(f.Size):
			return fmt.Errorf("the run at page %d ends after the file", start)
		case number > int64(len(used)):
			return fmt.Errorf("the run at page %d is in chunk %d of %d", start, number, len(used))
		case number == 0 && (at != 0 || f.Base == nil):
			return fmt.Errorf("the run of zeros at page %d has a place in a chunk or hides no base", start)
		case number == 0:
		case at+pages > int64(f.ChunkPages[number-1]):
			return fmt.Errorf("the run at page %d ends after its chunk", start)
		default:
			used[number-1] = true
		}
	}
	if i := slices.Index(used, false); i >= 0 {
		return fmt.Errorf("no run uses chunk %d", i+1)
	}
	return nil
}

// chunksOf and runsOf take a file that has passed checkFile.
func chunksOf(f *snapshotv1.File) []chunk {
	chunks := make([]chunk, len(f.GetChunkPages()))
	for i := range chunks {
		chunks[i] = chunk{Digest(f.ChunkDigests[i*digestSize:]), int64(f.ChunkPages[i])}
	}
	return chunks
}

func runsOf(f *snapshotv1.File) []run {
	chunks := chunksOf(f)
	runs := make([]run, 0, len(f.GetRuns())/runFields)
	var end int64
	for fields := range slices.Chunk(f.GetRuns(), runFields) {
		start := end + int64(fields[0])
		end = start + int64(fields[1])
		r := run{span: span{start, end}, at: int64(fields[3])}
		if fields[2] > 0 {
			r.chunk = &chunks[fields[2]-1]
		}
		runs = append(runs, r)
	}
	return runs
}

// setRuns encodes sorted runs, numbering the chunks by first use.
func setRuns(f *snapshotv1.File, runs []run) {
	numbers := map[Digest]uint32{}
	var end int64
	for _, r := range runs {
		var number uint32
		if r.chunk != nil {
			if number = numbers[r.chunk.digest]; number == 0 {
				f.ChunkDigests = append(f.ChunkDigests, r.chunk.digest[:]...)
				f.ChunkPages = append(f.ChunkPages, uint32(r.chunk.pages))
				number = uint32(len(f.ChunkPages))
				numbers[r.chunk.digest] = number
			}
		}
		f.Runs = append(f.Runs, uint32(r.start-end), uint32(r.pages()), number, uint32(r.at))
		end = r.end
	}
}

func findFile(m *snapshotv1.Manifest, name string) *snapshotv1.File {
	for _, f := range m.GetFiles() {
		if f.GetName() == name {
			return f
		}
	}
	return nil
}

func (s *Store) file(ref FileRef) (*snapshotv1.File, error) {
	m, err := s.Manifest(ref.Manifest)
	if err != nil {
		return nil, err
	}
	f := findFile(m, ref.Name)
	if f == nil {
		return nil, fmt.Errorf("file %q of manifest %s: %w", ref.Name, ref.Manifest, ErrNotFound)
	}
	return f, nil
}

// flatten returns every stored run of a file, its base's included.
func (s *Store) flatten(f *snapshotv1.File) ([]run, error) {
	runs := runsOf(f)
	if f.Base == nil {
		return runs, nil
	}
	d, err := ParseDigest(f.Base.Manifest)
	if err != nil {
		return nil, err
	}
	base, err := s.file(FileRef{d, f.Base.Name})
	if err != nil {
		return nil, asDamage("manifest", d, err)
	}
	inherited := within(runsOf(base), without([]span{{0, pagesIn(f.Size)}}, runs))
	runs = stored(append(runs, inherited...))
	sortRuns(runs)
	return runs, nil
}
