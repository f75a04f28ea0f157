package sleep

import (
	"cmp"
	"context"
	"slices"

	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/snapshot"
)

// A layout is pages and their places in one range.
type layout struct {
	r        *pages.Range
	bindings []pages.Binding
}

// layouts returns where the pool's pages are: in the home range, in its graphs' windows,
// and under its elastic buffers.
func (s *Sleeper) layouts(st *heap.State, p *heap.Pool) []layout {
	home := st.HomeRange()
	var units pages.Units
	others := s.graphs.Windows(st, p)
	for c, seg := range st.SegmentsOf(p) {
		switch {
		case c.Role == heap.Elastic:
			others = append(others, c.Sparse)
		case !c.Role.HasTenant():
			units.Add(home.Run(seg.Span))
		}
	}
	layouts := []layout{{home, home.Bindings(units)}}
	for _, r := range others {
		layouts = append(layouts, layout{r, r.Bindings(r.Backed())})
	}
	return layouts
}

// distinctPages lists each page once, though windows share them.
func distinctPages(layouts []layout) (all []*pages.Page, size int64) {
	seen := map[*pages.Page]bool{}
	for _, l := range layouts {
		for _, b := range l.bindings {
			if !seen[b.Page] {
				seen[b.Page], all, size = true, append(all, b.Page), size+b.Page.Size
			}
		}
	}
	return all, size
}

// suspend releases the pages of layouts, of which only the first so many are mapped.
func suspend(st *heap.State, layouts []layout, mapped int) {
	for _, l := range layouts[:mapped] {
		l.r.Unmap(l.bindings)
	}
	all, _ := distinctPages(layouts)
	st.Suspend(all)
}

// resume gives memory to all of the pool's pages, maps them and restores their contents,
// or leaves them all suspended.
func (s *Sleeper) resume(ctx context.Context, st *heap.State, p *heap.Pool) error {
	layouts := s.layouts(st, p)
	all, size := distinctPages(layouts)
	return st.Satisfy(heap.Demand{Size: size, Pool: p, Stream: snapshot.NoStream, Context: ctx}, func(bool) error {
		if err := st.Resume(p, all, size); err != nil {
			return err
		}
		return fill(st, inBatches(layouts), s.saved[p].present(contents(st, p)))
	})
}

// inBatches cuts layouts short enough that the first is mapped at once, and long enough that
// copying one takes longer than mapping the next.
func inBatches(layouts []layout) (batches []layout) {
	const pagesInBatch = 16
	for _, l := range layouts {
		for bindings := range slices.Chunk(l.bindings, pagesInBatch) {
			batches = append(batches, layout{l.r, bindings})
		}
	}
	return batches
}

// fill maps each batch while the contents of the earlier ones are on their way. Mapping
// them all first would add a fifth to a wake.
func fill(st *heap.State, batches []layout, saved transfers) (err error) {
	mapped, copies := 0, copier{st: st, toDevice: true}
	for ; mapped < len(batches) && err == nil; mapped++ {
		l := batches[mapped]
		if err = l.r.Bind(l.bindings); err != nil {
			break
		}
		var ready transfers
		for run := range pages.Covered(l.bindings).Runs() {
			ready = saved.appendWithin(ready, l.r.Span(run))
		}
		err = copies.queue(ready)
	}
	if err = cmp.Or(err, copies.finish()); err != nil {
		suspend(st, batches, mapped)
	}
	return err
}
