package report

import (
	"fmt"
	"io"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/gpumem/gpumem/snapshot"
)

const (
	textRows = 10
	// textCallers bounds the callers that are printed under a failed or peak request.
	textCallers = 4
)

// Text writes the verdict: why a request failed, or else what made the peak. Tables
// follow, of what has changed, the live buffers, the pools, what keeps memory from
// being released, the graphs, and the memory outside the allocator.
func (o Options) Text(w io.Writer, snaps ...*snapshot.Snapshot) error {
	return o.writeText(w, snaps, func(d *device) []table {
		return slices.Concat(d.changeTables(textRows), d.growthTables(textRows), d.liveTables(textRows), d.stateTables(textRows))
	})
}

// Verdict writes only the first part of Text.
func (o Options) Verdict(w io.Writer, snaps ...*snapshot.Snapshot) error {
	return o.writeText(w, snaps, func(*device) []table { return nil })
}

func (o Options) writeText(w io.Writer, snaps []*snapshot.Snapshot, tables func(*device) []table) error {
	devices, err := o.devices(snaps)
	if err != nil {
		return err
	}
	var out printer
	for i, d := range failuresFirst(devices) {
		if i > 0 {
			out.WriteString("\n")
		}
		out.WriteString(strings.TrimSuffix(d.title()+"; "+d.source(), "; ") + "\n")
		out.verdict(d)
		for _, t := range tables(d) {
			out.table(t)
		}
	}
	_, err = io.WriteString(w, out.String())
	return err
}

type printer struct {
	strings.Builder
	explained []word // so far, for this device
}

func (p *printer) verdict(d *device) {
	v := d.verdict()
	fmt.Fprintf(&p.Builder, "\n%s\n", v.Headline)
	var lines [][]string
	for i, f := range v.Facts {
		if i > 0 && f.Topic == v.Facts[i-1].Topic {
			f.Topic = ""
		}
		lines = append(lines, []string{f.Topic, f.Text})
		if f.Topic == askedBy {
			callers := slices.DeleteFunc(slices.Clone(d.places.Calls(d.places.Add(f.Site))), func(call string) bool { return strings.Contains(f.Text, call) })
			for _, call := range callers[:min(len(callers), textCallers)] {
				lines = append(lines, []string{"", "  under " + call})
			}
		}
	}
	p.align(make([]column, 2), lines)

	fmt.Fprintf(&p.Builder, "\n%s\n", v.AccountTitle)
	lines, p.explained = nil, nil
	for _, a := range v.Account {
		lines, p.explained = append(lines, []string{Size(a.Bytes), a.Name, a.Meaning}), append(p.explained, a.word)
	}
	p.align([]column{{Numeric: true}, {}, {}}, lines)
	if len(v.Advice) > 0 {
		fmt.Fprintf(&p.Builder, "\nWhat to try\n  - %s\n", strings.Join(v.Advice, "\n  - "))
	}
}

func (p *printer) table(t table) {
	fmt.Fprintf(&p.Builder, "\n%s\n", t.Title)
	var lines [][]string
	if len(t.Rows) > 0 {
		lines = append(lines, nil)
		for _, c := range t.Columns {
			lines[0] = append(lines[0], strings.ToUpper(c.Name))
		}
	}
	for _, r := range t.Rows {
		lines = append(lines, r.Cells)
	}
	p.align(t.Columns, lines)
	for _, note := range t.Notes {
		fmt.Fprintf(&p.Builder, "  %s\n", note)
	}
	for _, w := range t.Words {
		if !slices.Contains(p.explained, w) {
			fmt.Fprintf(&p.Builder, "  %s\n", w)
			p.explained = append(p.explained, w)
		}
	}
}

// align lays the cells out itself, since text/tabwriter aligns all columns alike.
func (p *printer) align(columns []column, lines [][]string) {
	widths := make([]int, len(columns))
	for _, cells := range lines {
		for i, cell := range cells {
			widths[i] = max(widths[i], utf8.RuneCountInString(cell))
		}
	}
	for _, cells := range lines {
		line := ""
		for i, cell := range cells {
			width := widths[i]
			if !columns[i].Numeric {
				width = -width
			}
			line += fmt.Sprintf("  %*s", width, cell)
		}
		p.WriteString(strings.TrimRight(line, " ") + "\n")
	}
}
