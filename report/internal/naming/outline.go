package naming

import (
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/snapshot"
)

// mostBetween bounds the library calls between two of the user's that an outline shows one by one.
const mostBetween = 2

// Outline returns the telling calls of a site that has been added, outermost first, in few enough
// rows that the user's own stay in view. It leaves out the library that started the user's code, such as
// Jupyter or pytest, and makes one row of a library that calls back into it, such as a trainer's loop.
func (t *Table) Outline(site snapshot.Site) (rows []string) {
	calls := make([]call, len(site.Frames))
	for i, f := range site.Frames {
		calls[i] = t.calls[f]
	}
	calls, _ = telling(calls)
	var library []string // the calls since the user's latest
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
