package output

import (
	"encoding/json"
	"os/exec"
	"strings"
	"testing"
	"unicode"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"sigs.k8s.io/yaml"
)

const hostile = "a\x1b[2Jb\u009b31mc\u202ed\re\nf\tg\x7f\a\u0085é𝄞"

type quoting struct {
	Text string `json:"text"`
}

func (q quoting) Print(page *Page) {
	page.Line("%s", q.Text)
	Table(page, []quoting{q}, Column[quoting]{Title: "TEXT", Cell: func(q quoting) string { return q.Text }})
}

func TestNoFormatPassesAControlOn(t *testing.T) {
	for _, format := range []Format{"", Wide, JSON, YAML} {
		rendered, err := format.Render(quoting{hostile})
		require.NoError(t, err)
		for _, r := range string(rendered) {
			// YAML's writer leaves the marks of writing direction as they are.
			assert.True(t, r == '\n' || unicode.IsGraphic(r) || format == YAML && !unicode.IsControl(r), "-o %s has %U", format, r)
		}
		var read quoting
		switch format {
		case JSON:
			require.NoError(t, json.Unmarshal(rendered, &read))
			assert.Equal(t, hostile, read.Text)
		case YAML:
			require.NoError(t, yaml.Unmarshal(rendered, &read))
			assert.Equal(t, hostile, read.Text)
		default:
			assert.Equal(t, 3, strings.Count(string(rendered), "\n"), "no text makes a line of its own")
		}
	}
}

func TestAShellReadsACommandsWordsBack(t *testing.T) {
	words := []string{"plain", "", "two words", "it's", "$(echo no)", "`echo no`", "a;b", "*", "~", "#", `\`, "k=v", "{a,b}"}
	printed, err := exec.CommandContext(t.Context(), "sh", "-c", Command(append([]string{"printf", `%s\n`}, words...)...)).Output()
	require.NoError(t, err)
	assert.Equal(t, strings.Join(words, "\n")+"\n", string(printed))
}

func TestABarIsEmptyOrFullOnlyWhenItIsSo(t *testing.T) {
	for want, share := range map[int][2]int64{0: {0, 0}, 1: {1, 1000}, 5: {50, 100}, 9: {999, 1000}, 10: {7, 0}} {
		assert.Equal(t, strings.Repeat("█", want)+strings.Repeat("░", 10-want), Bar(share[0], share[1]))
	}
}

func TestAFrameIsCroppedToItsTerminal(t *testing.T) {
	assert.Equal(t, "██░\nab\n", string(crop([]byte("██░░\nab\nc\n"), 3, 2)))
}
