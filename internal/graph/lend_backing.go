package graph

import (
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/window"
	"github.com/gpumem/gpumem/segments"
)

// lentBacking places buffers in a window as a capture's does, but gives up only the pages that
// no graph needs.
type lentBacking struct {
	heap.Backing
	window *window.Window
}

// newLentBacking returns the backing for lent work in a new window, given that for a capture there.
func newLentBacking(w *window.Window, ofCapture heap.Backing) heap.Backing {
	w.Loosen()
	return lentBacking{ofCapture, w}
}

// Release implements [heap.Backing].
func (b lentBacking) Release(_ *heap.State, _ *heap.Cache, spans []segments.Span) {
	r := b.window.Range
	for _, span := range spans {
		r.Owned.Remove(r.Run(span))
	}
	b.window.DropUnshared()
}
