package podlog

import (
	"cmp"
	"maps"
	"os"
	"slices"
)

// measurings is how often a pod's logs are measured while they grow by their limit.
const measurings = 64

// Grew says that bytes were appended to one of the pod's logs. While they are too large together,
// it deletes the oldest file of the largest.
func (p *Pod) Grew(bytes int) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	step := p.layout.MaxPodBytes / measurings
	if p.grown += int64(bytes); p.layout.MaxPodBytes == 0 || p.grown < step {
		return nil
	}
	p.grown = 0
	var total int64
	sizes := map[*Log]int64{}
	for _, log := range p.logs {
		sizes[log] = log.storedBytes()
		total += sizes[log]
	}
	// The logs grow by a step before the next look.
	for total > p.layout.MaxPodBytes-step {
		largest := slices.MaxFunc(slices.Collect(maps.Keys(sizes)), func(a, b *Log) int { return cmp.Compare(sizes[a], sizes[b]) })
		freed, err := largest.shed()
		if err != nil || freed == 0 {
			return err
		}
		sizes[largest], total = sizes[largest]-freed, total-freed
	}
	return nil
}

func (l *Log) storedBytes() int64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	total := sizeOf(l.paths.current)
	for _, path := range l.rotated {
		total += sizeOf(path)
	}
	return total
}

// shed deletes the oldest file, which may be the current one.
func (l *Log) shed() (freed int64, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.rotated) == 0 {
		if err := l.beginRotation(l.end()); err != nil {
			return 0, err
		}
		if err := l.finishRotation(); err != nil || len(l.rotated) == 0 {
			return 0, err
		}
	}
	freed = sizeOf(l.rotated[0])
	if err := removeIfPresent(l.rotated[0]); err != nil {
		return 0, err
	}
	l.rotated, l.first = l.rotated[1:], l.first+1
	return freed, nil
}

func sizeOf(path string) int64 {
	info, err := os.Stat(path)
	if err != nil {
		return 0
	}
	return info.Size()
}
