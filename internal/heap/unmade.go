package heap

import (
	"cmp"
	"context"
	"fmt"
	"sync"

	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/pages"
)

// Require refuses an argument that was not given.
func Require(what string, given bool) error {
	if !given {
		return fmt.Errorf("%w: %s is nil", fault.ErrInvalid, what)
	}
	return nil
}

func checkContext(ctx context.Context) error { return Require("the context", ctx != nil) }

// unmade stands in for a nil or zero graph, and its heap for such a heap. That heap
// is closed from the start, so every call fails with no check of its own.
var unmade = sync.OnceValue(func() *Graph {
	h := newHeap(Config{})
	h.home.Range = new(pages.Range)
	h.close(fmt.Errorf("%w: the allocator or graph is nil or zero", fault.ErrInvalid))
	h.device.Close(nil)
	return &Graph{heap: h, origin: new(stream)}
})

// OrUnmade returns h or, if Open did not make it, a heap that refuses every call.
func OrUnmade(h *Heap) *Heap {
	if h == nil || h.open == nil {
		return unmade().heap
	}
	return h
}

// GraphOrUnmade is OrUnmade for a graph.
func GraphOrUnmade(g *Graph) *Graph {
	if g == nil || g.heap == nil {
		return unmade()
	}
	return g
}

// errStranger is the error for a graph of h that meets something of another heap.
func (h *Heap) errStranger() error { return cmp.Or(h.Err(), fault.ErrOtherAllocator) }

func (p *Handle) unmade() bool { return p == nil || p.pool == nil }
