package podlog

import (
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

const stamp = "2026-01-02T03:04:05.000000006Z"

var (
	identity = Identity{Namespace: "default", Name: "web", UID: "uid"}
	firstRun = Run{Container: "main"}
)

func openPod(dir string, identity Identity, maxFileBytes int64, maxFiles int) *Pod {
	layout := Layout{Dir: filepath.Join(dir, "pods"), LinkDir: filepath.Join(dir, "containers"), MaxFileBytes: maxFileBytes, MaxFiles: maxFiles}
	return layout.Pod(identity, filepath.Join(dir, "cursors"))
}

func add(t require.TestingT, log *Log, lines string) {
	offset, err := log.Offset()
	require.NoError(t, err)
	_, err = log.Append(offset, []byte(lines))
	require.NoError(t, err)
}

func stored(text string) string { return stamp + " stdout F " + text + "\n" }

func text(t require.TestingT, log *Log, options ReadOptions) string {
	var out strings.Builder
	require.NoError(t, log.Read(context.Background(), options, &out))
	return out.String()
}

func TestTheLayoutIsTheKubelets(t *testing.T) {
	for _, name := range []string{"web", strings.Repeat("n", 253)} {
		dir := t.TempDir()
		named := Identity{Namespace: "default", Name: name, UID: "uid"}
		add(t, openPod(dir, named, 1<<20, 2).Log(firstRun), stored("hello"))
		links, _ := filepath.Glob(filepath.Join(dir, "containers/*"))
		require.Len(t, links, 1)
		assert.Regexp(t, `/(web|n+)_default_main-[0-9a-f]{64}\.log$`, links[0])
		target, err := os.Readlink(links[0])
		require.NoError(t, err)
		assert.Regexp(t, `/pods/default_(web|n+)_uid/main/0\.log$`, target)
		content, err := os.ReadFile(links[0])
		require.NoError(t, err)
		assert.Equal(t, stored("hello"), string(content))

		require.NoError(t, openPod(dir, named, 1<<20, 2).Remove())
		left, _ := filepath.Glob(filepath.Join(dir, "*/*"))
		assert.Empty(t, left)
	}
}

func TestReadOptions(t *testing.T) {
	log := openPod(t.TempDir(), identity, 100, 5).Log(firstRun)
	add(t, log, "2026-01-02T03:04:01Z stdout F one\n2026-01-02T03:04:02Z stderr P tw\n")
	add(t, log, "2026-01-02T03:04:02.5Z stderr F o\n2026-01-02T03:04:03Z stdout F \n")
	add(t, log, "2026-01-02T03:04:04Z stdout F  four \xff\n")
	for name, c := range map[string]struct {
		options ReadOptions
		want    string
	}{
		"all":          {ReadOptions{}, "one\ntwo\n\n four \xff\n"},
		"tail":         {ReadOptions{TailLines: new(int64(2))}, "\n four \xff\n"},
		"no tail":      {ReadOptions{TailLines: new(int64(0))}, ""},
		"long tail":    {ReadOptions{TailLines: new(int64(99))}, "one\ntwo\n\n four \xff\n"},
		"since":        {ReadOptions{Since: time.Date(2026, 1, 2, 3, 4, 3, 0, time.UTC)}, "\n four \xff\n"},
		"limit":        {ReadOptions{LimitBytes: new(int64(5))}, "one\nt"},
		"limit follow": {ReadOptions{LimitBytes: new(int64(4)), Follow: true}, "one\n"},
		"timestamps":   {ReadOptions{Timestamps: true, LimitBytes: new(int64(70))}, "2026-01-02T03:04:01.000000000Z one\n2026-01-02T03:04:02.000000000Z two\n"},
	} {
		assert.Equal(t, c.want, text(t, log, c.options), name)
	}
}

func TestMalformedChunksAreTurnedDown(t *testing.T) {
	log := openPod(t.TempDir(), identity, 1<<20, 2).Log(firstRun)
	add(t, log, stored("good"))
	for _, chunk := range []string{
		"plain\n", stamp + " stdout F no end", stamp + " stdin F x\n", stamp + " stdout X x\n", "yesterday stdout F x\n",
		stored("good") + "\n", stored(strings.Repeat("x", MaxChunkBytes)),
	} {
		_, err := log.Append(uint64(len(stored("good"))), []byte(chunk))
		assert.ErrorIs(t, err, ErrMalformed)
	}
	for _, offset := range []uint64{3, 1 << 63} {
		_, err := log.Append(offset, []byte(stored("astride")))
		assert.ErrorIs(t, err, ErrMalformed)
	}
	assert.Equal(t, "good\n", text(t, log, ReadOptions{}))
}

func TestNothingIsLostOrRepeatedAcrossKills(t *testing.T) {
	rapid.Check(t, func(rt *rapid.T) {
		dir := t.TempDir()
		maxFileBytes := rapid.SampledFrom([]int64{200, 200_000}).Draw(rt, "maxFileBytes")
		pod := openPod(dir, identity, maxFileBytes, 100)
		defer func() { pod.Close() }()
		var (
			want   []string
			offset uint64
		)
		for step := range rapid.IntRange(1, 12).Draw(rt, "steps") {
			log := pod.Log(firstRun)
			have, err := log.Offset()
			require.NoError(rt, err)
			require.Equal(rt, offset, have)
			gap := rapid.SampledFrom([]uint64{0, 0, 0, 77}).Draw(rt, "gap")
			line := fmt.Sprint(step, strings.Repeat("x", rapid.SampledFrom([]int{0, 50, 40_000}).Draw(rt, "length")))
			for repeat := range 2 {
				missing, err := log.Append(offset+gap, []byte(stored(line)))
				require.NoError(rt, err)
				require.Equal(rt, gap*uint64(1-repeat), missing)
			}
			want, offset = append(want, line+"\n"), offset+gap+uint64(len(stored(line)))

			rotating := cursor{Offset: offset, Rotating: time.Now().UTC().Format(rotatedStamp)}
			switch rapid.SampledFrom([]string{"none", "between", "mid-line", "before rename", "after rename"}).Draw(rt, "kill") {
			case "none":
				continue
			case "mid-line":
				_, err = log.file.WriteString(stamp + " stdout F torn")
			case "before rename":
				err = log.setCursor(rotating)
			case "after rename":
				require.NoError(rt, log.setCursor(rotating))
				err = os.Rename(log.paths.current, log.paths.current+"."+rotating.Rotating)
			}
			require.NoError(rt, err)
			pod.Close()
			pod = openPod(dir, identity, maxFileBytes, 100)
		}
		log := pod.Log(firstRun)
		_, err := log.Offset()
		require.NoError(rt, err)
		tail := rapid.IntRange(0, len(want)).Draw(rt, "tail")
		require.Equal(rt, strings.Join(want, ""), text(rt, log, ReadOptions{}))
		require.Equal(rt, strings.Join(want[len(want)-tail:], ""), text(rt, log, ReadOptions{TailLines: new(int64(tail))}))
	})
}

func TestFollowCrossesRotationsUntilTheEnd(t *testing.T) {
	dir := t.TempDir()
	log := openPod(dir, identity, 100, 3).Log(firstRun)
	in, out := io.Pipe()
	go func() { out.CloseWithError(log.Read(t.Context(), ReadOptions{Follow: true}, out)) }()
	for i := range 20 {
		line := fmt.Sprint("line ", i)
		add(t, log, stored(line))
		got := make([]byte, len(line)+1)
		_, err := io.ReadFull(in, got)
		require.NoError(t, err)
		require.Equal(t, line+"\n", string(got))
	}
	log.End()
	rest, err := io.ReadAll(in)
	require.NoError(t, err)
	assert.Empty(t, rest)

	files, _ := filepath.Glob(filepath.Join(dir, "pods/*/main/*"))
	assert.Len(t, files, 3)
	_, err = log.Append(0, []byte(stored("late")))
	assert.ErrorIs(t, err, ErrEnded)
}

func TestASlowFollowerGetsTheEndOfALogThatIsRemoved(t *testing.T) {
	pod := openPod(t.TempDir(), identity, 1000, 3)
	log := pod.Log(firstRun)
	add(t, log, stored("first"))
	in, out := io.Pipe()
	go func() { out.CloseWithError(log.Read(t.Context(), ReadOptions{Follow: true}, out)) }()
	_, err := in.Read(make([]byte, 1))
	require.NoError(t, err)

	add(t, log, stored("last"))
	log.End()
	require.NoError(t, pod.Remove())
	rest, err := io.ReadAll(in)
	require.NoError(t, err)
	assert.Equal(t, "irst\nlast\n", string(rest))
}
