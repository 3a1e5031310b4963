package output

import (
	"regexp"
	"strconv"
	"strings"
	"unicode"
)

// Clean returns text as one line that a terminal shows and does not obey.
func Clean(text string) string {
	var clean strings.Builder
	for _, r := range text {
		switch {
		case r == '\n' || r == '\t':
			clean.WriteByte(' ')
		case unicode.IsGraphic(r):
			clean.WriteRune(r)
		default:
			clean.WriteString(strings.Trim(strconv.QuoteRuneToASCII(r), "'"))
		}
	}
	return clean.String()
}

var plainWord = regexp.MustCompile(`^[\w@%+:,./-][\w@%+=:,./-]*$`)

// Command returns a line from which a POSIX shell takes exactly these words.
func Command(words ...string) string {
	quoted := make([]string, len(words))
	for i, word := range words {
		if quoted[i] = word; !plainWord.MatchString(word) {
			quoted[i] = "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
		}
	}
	return strings.Join(quoted, " ")
}

// Plugin is Command for one of the plugin's own.
func Plugin(words ...string) string { return "kubectl vmpool " + Command(words...) }
