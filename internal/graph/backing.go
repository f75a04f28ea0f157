package graph

import (
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/internal/mem/place"
	"github.com/gpumem/gpumem/internal/mem/window"
	"github.com/gpumem/gpumem/segments"
	"github.com/gpumem/gpumem/snapshot"
)

// windowBacking gives a capture's caches their memory from the graph's window.
type windowBacking struct{ window *window.Window }

func (windowBacking) Traits(*heap.Pool) arena.Traits {
	return arena.Traits{Kind: snapshot.Window, Grain: pages.UnitSize, SharesPages: true}
}

func (b windowBacking) Place(_ *heap.State, c *heap.Cache, request arena.Request, effort heap.Effort) (arena.Ref, error) {
	job := place.Job{Request: request, Arena: &c.Arena, Tight: effort.Tight}
	// Grow by full pages only once the graph is large. A small graph's full page would just be
	// swapped for small ones when its capture ends.
	if full := b.window.PageSize(); c.Size()+request.Size() > full/4 {
		job.Step = full
	}
	if effort.Grow {
		job.Source = b.window.Source()
	}
	return b.window.Place(job)
}

func (b windowBacking) Release(_ *heap.State, _ *heap.Cache, spans []segments.Span) {
	b.disown(spans)
	b.window.DropIdle()
}

// disown records that no cache holds the spans any more.
func (b windowBacking) disown(spans []segments.Span) {
	r := b.window.Range
	for _, span := range spans {
		r.Disown(r.Run(span))
	}
}

// lentBacking is windowBacking for lent work. It gives up only the pages that no graph needs.
type lentBacking struct{ windowBacking }

func (b lentBacking) Release(_ *heap.State, _ *heap.Cache, spans []segments.Span) {
	b.disown(spans)
	b.window.DropUnshared()
}

// backing returns where the capture's memory comes from, and opens its window on first use.
func (c *Capture) backing(st *heap.State, plain bool) (heap.Backing, error) {
	if plain {
		return heap.Plain{}, nil
	}
	if c.window == nil {
		scratch := c.scratch
		if c.foreign() { // we cannot order its launches, so it shares nothing
			scratch = window.NewShared(c.pool.Supply(false))
		}
		w, err := st.OpenWindow(scratch)
		if err != nil {
			return nil, err
		}
		c.window = w
	}
	return windowBacking{c.window}, nil
}

// privatizeOutputs gives pages of their own to the buffers that the capture left live,
// other than transient ones. It drops the heap's lock at times.
func (c *Capture) privatizeOutputs(st *heap.State) error {
	if c.window == nil {
		return nil
	}
	var outputs pages.Units
	for _, cache := range c.caches {
		cache.Exclusive(func() {
			for i := range cache.LiveBlocks() {
				if cache.SharesPages && cache.Guard(i) == nil {
					cache.Backing(i, func(span segments.Span) { outputs.Add(c.window.Range.Run(span)) })
				}
			}
		})
	}
	fill := c.window.Settle(outputs)
	return st.Satisfy(heap.Demand{Size: int64(outputs.Len()) * pages.UnitSize, Pool: c.pool, Stream: c.origin.Line.ID, Context: c.ctx}, func(bool) error {
		st.Sweep()
		return fill()
	})
}
