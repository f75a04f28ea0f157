package graph

import (
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/window"
	"github.com/gpumem/gpumem/segments"
)

// lentBacking places buffers in a window as a capture's does, but gives up only the pages that
// no graph needs.
type lentBacking struct{ windowBacking }

// newLentBacking returns the backing for lent work in a new window.
func newLentBacking(w *window.Window) heap.Backing {
	w.Loosen()
	return lentBacking{windowBacking{w}}
}

// Release implements [heap.Backing].
func (b lentBacking) Release(_ *heap.State, _ *heap.Cache, spans []segments.Span) {
	b.disown(spans)
	b.window.DropUnshared()
}
