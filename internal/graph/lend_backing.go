package lend

import (
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/window"
	"github.com/gpumem/gpumem/segments"
)

// backing places buffers in a window as a capture's does, but gives up only the pages that
// no graph needs.
type backing struct {
	heap.Backing
	window *window.Window
}

// Backing returns the backing for lent work in a new window, given that for a capture there.
func Backing(w *window.Window, ofCapture heap.Backing) heap.Backing {
	w.Loosen()
	return backing{ofCapture, w}
}

// Release implements [heap.Backing].
func (b backing) Release(_ *heap.State, _ *heap.Cache, spans []segments.Span) {
	r := b.window.Range
	for _, span := range spans {
		r.Owned.Remove(r.Run(span))
	}
	b.window.DropUnshared()
}
