package output

import (
	"bytes"
	"io"
	"os"

	"golang.org/x/term"
)

// A Screen shows one frame after another: in place on a terminal, and otherwise in a row.
type Screen struct {
	out    io.Writer
	format Format
	// terminal is nil unless frames are drawn in place.
	terminal *os.File
	shown    bool
}

// NewScreen returns a screen for frames in a format.
func NewScreen(out io.Writer, format Format) *Screen {
	screen := &Screen{out: out, format: format}
	if file, ok := out.(*os.File); ok && format.IsText() && term.IsTerminal(int(file.Fd())) && os.Getenv("TERM") != "dumb" {
		screen.terminal = file
	}
	return screen
}

// Redraws reports whether a frame replaces the last.
func (s *Screen) Redraws() bool { return s.terminal != nil }

// Show draws a frame. It sets no mode of the terminal, so there is none to restore after a kill.
func (s *Screen) Show(frame []byte) error {
	const home, eraseBelow = "\x1b[H", "\x1b[J"
	var before string
	switch {
	case s.terminal != nil:
		if width, height, err := term.GetSize(int(s.terminal.Fd())); err == nil && width > 0 && height > 1 {
			frame = crop(frame, width, height-1)
		}
		before = home + eraseBelow
	case s.format == YAML:
		before = "---\n"
	case s.shown && s.format.IsText():
		before = "\n"
	}
	s.shown = true
	_, err := s.out.Write(append([]byte(before), frame...))
	return err
}

func crop(frame []byte, width, height int) (cropped []byte) {
	for line := range bytes.Lines(frame) {
		if height--; height < 0 {
			break
		}
		runes := bytes.Runes(bytes.TrimSuffix(line, []byte("\n")))
		cropped = append(cropped, string(runes[:min(len(runes), width)])+"\n"...)
	}
	return cropped
}
