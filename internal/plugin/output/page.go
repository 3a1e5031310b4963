package output

import (
	"bytes"
	"cmp"
	"fmt"
	"strings"

	"k8s.io/cli-runtime/pkg/printers"
)

// A Page collects a report's text. All that goes in is cleaned.
type Page struct {
	wide bool
	text bytes.Buffer
}

// Line adds a line.
func (p *Page) Line(format string, args ...any) {
	p.text.WriteString(Clean(fmt.Sprintf(format, args...)) + "\n")
}

// Gap adds an empty line, unless the page is empty.
func (p *Page) Gap() {
	if p.text.Len() > 0 {
		p.text.WriteByte('\n')
	}
}

// Rows adds aligned cells. An empty one shows as a dash.
func (p *Page) Rows(rows ...[]string) {
	aligned := printers.GetNewTabWriter(&p.text)
	for _, row := range rows {
		cells := make([]string, len(row))
		for i, cell := range row {
			cells[i] = cmp.Or(Clean(cell), "-")
		}
		fmt.Fprintln(aligned, strings.Join(cells, "\t"))
	}
	_ = aligned.Flush() // A buffer takes all.
}

// A Column is one of a table of items.
type Column[Item any] struct {
	Title string
	// Wide columns show only with -o wide.
	Wide bool
	Cell func(Item) string
}

// Table adds a row for each item, under the columns' titles.
func Table[Item any](p *Page, items []Item, columns ...Column[Item]) {
	rows := make([][]string, 1+len(items))
	for _, column := range columns {
		if column.Wide && !p.wide {
			continue
		}
		rows[0] = append(rows[0], column.Title)
		for i, item := range items {
			rows[1+i] = append(rows[1+i], column.Cell(item))
		}
	}
	p.Rows(rows...)
}
