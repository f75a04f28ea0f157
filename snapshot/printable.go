package snapshot

import (
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"
)

// Printable returns text with each control character, and each byte that is not
// UTF-8, spelled as Go escapes it. Such text can neither steer a terminal nor hide
// or reorder what is shown next to it.
func Printable(text string) string {
	if utf8.ValidString(text) && !strings.ContainsFunc(text, func(r rune) bool { return !strconv.IsGraphic(r) }) {
		return text
	}
	var out strings.Builder
	for text != "" {
		r, size := utf8.DecodeRuneInString(text)
		if char := text[:size]; strconv.IsGraphic(r) && utf8.ValidString(char) {
			out.WriteString(char)
		} else {
			out.WriteString(strings.Trim(strconv.Quote(char), `"`))
		}
		text = text[size:]
	}
	return out.String()
}

// Printable returns a copy of s in which all text has been through [Printable].
// It shares its segments and history with s.
func (s *Snapshot) Printable() *Snapshot {
	out := *s
	out.Source, out.Device.Name = Printable(s.Source), Printable(s.Device.Name)
	out.Device.Processes = edited(s.Device.Processes, func(p *Process) { p.Name = Printable(p.Name) })
	out.Pools = edited(s.Pools, func(p *Pool) { p.Name = Printable(p.Name) })
	out.Graphs = edited(s.Graphs, func(g *Graph) { g.Name, g.Origin = Printable(g.Name), g.Origin.printable() })
	out.Sites = edited(s.Sites, (*Site).makePrintable)
	out.Peak.Site.makePrintable()
	if s.Failure != nil {
		out.Failure = new(*s.Failure)
		out.Failure.Site.makePrintable()
	}
	return &out
}

func edited[T any](items []T, edit func(*T)) []T {
	items = slices.Clone(items)
	for i := range items {
		edit(&items[i])
	}
	return items
}

func (f Frame) printable() Frame { return Frame{Printable(f.Function), Printable(f.File), f.Line} }

func (s *Site) makePrintable() {
	s.Label = Printable(s.Label)
	if slices.ContainsFunc(s.Frames, func(f Frame) bool { return f != f.printable() }) {
		s.Frames = edited(s.Frames, func(f *Frame) { *f = f.printable() })
	}
}
