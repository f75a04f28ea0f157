package naming

import (
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/snapshot"
)

// mostBetween is the most library calls that an outline lists one by one between two of the user's calls.
const mostBetween = 2

// Outline shortens a site's stack for the flame graph, so that the user's own calls stay in view. It returns
// the telling calls, outermost first. The site must have been added to the table.
//
// Outline leaves out the library that started the user's code, such as Jupyter or pytest. A library that calls
// back into the user's code, such as a trainer's loop, becomes one row.
func (t *Table) Outline(site snapshot.Site) (rows []string) {
	calls := make([]call, len(site.Frames))
	for i, f := range site.Frames {
		calls[i] = t.calls[f]
	}
	calls, _ = telling(calls)
	var library []string // the library calls since the user's latest call
	for _, c := range slices.Backward(calls) {
		switch {
		case c.kind != User:
			library = append(library, c.text)
			continue
		case rows == nil:
			library = nil
		case len(library) > mostBetween:
			library = []string{fmt.Sprintf("%s, and %d more library calls", library[0], len(library)-1)}
		}
		rows, library = append(append(rows, library...), c.text), nil
	}
	return append(rows, library...)
}
