package sleep

import (
	"cmp"
	"context"
	"slices"

	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/snapshot"
)

// A layout is pages and their places in one range.
type layout struct {
	r        *pages.Range
	bindings []pages.Binding
}

// layouts returns the pages that a group of pools gives up in a sleep or, if waking is true, needs
// back. They lie in the home range, in the windows of the pools' graphs, and under the pools'
// elastic buffers.
func (s *Sleeper) layouts(st *heap.State, group []*heap.Pool, waking bool) []layout {
	home, members := st.HomeRange(), setOf(group)
	var units pages.Units
	if st.Heap().Asleep() { // the pages that no pool owns go too
		units = slices.Clone(home.Backed())
	}
	var others []*pages.Range
	var shared []pages.Run
	for _, p := range group {
		others = append(others, s.graphs.Windows(st, p)...)
	}
	for c, seg := range st.Segments() {
		switch {
		case c.Kind == snapshot.Mapped && members[c.Pool]:
			units.Add(home.Run(seg.Span))
			shared = append(shared, sharedRuns(st, c, seg)...)
		case c.Kind == snapshot.Mapped:
			units.Remove(home.Run(seg.Span))
		case c.Role == heap.Elastic && members[c.Pool]:
			others = append(others, c.Sparse)
		}
	}
	for _, run := range shared {
		units.Remove(run)
	}
	if waking {
		units = units.Within(home.Dormant(), nil)
	}
	layouts := []layout{{home, home.Bindings(units)}}
	for _, r := range others {
		layouts = append(layouts, layout{r, r.Bindings(r.Backed())})
	}
	return layouts
}

func setOf(group []*heap.Pool) map[*heap.Pool]bool {
	members := map[*heap.Pool]bool{}
	for _, p := range group {
		members[p] = true
	}
	return members
}

// sharedRuns returns the pages under a segment's shared buffers, which another process may have imported.
func sharedRuns(st *heap.State, c *heap.Cache, seg *arena.Segment) (runs []pages.Run) {
	c.Exclusive(func() {
		for _, content := range c.AppendContents(nil, seg) {
			if content.Shared {
				runs = append(runs, st.HomeRange().Outer(st.HomeRange().Run(content.Span)))
			}
		}
	})
	return runs
}

// distinctPages returns each page of layouts once, even if several windows map it.
func distinctPages(layouts []layout) (all []*pages.Page) {
	seen := map[*pages.Page]bool{}
	for _, l := range layouts {
		for _, b := range l.bindings {
			if !seen[b.Page] {
				seen[b.Page], all = true, append(all, b.Page)
			}
		}
	}
	return all
}

// suspend unmaps layouts[:mapped], and releases the memory of all the layouts' pages. The other
// layouts must be unmapped already.
func suspend(st *heap.State, layouts []layout, mapped int) {
	for _, l := range layouts[:mapped] {
		if l.r.Unmap(l.bindings); l.r == st.HomeRange() {
			l.r.MarkDormant(l.bindings)
		}
	}
	st.Suspend(distinctPages(layouts))
}

// resume gives memory to all of a group's pages, maps them and restores their contents,
// or leaves them all suspended.
func (s *Sleeper) resume(ctx context.Context, st *heap.State, group []*heap.Pool) error {
	layouts, payer := s.layouts(st, group, true), st.PayerFor(group)
	all := distinctPages(layouts)
	onDevice, _ := pages.ByPlace(all)
	return st.Satisfy(heap.Demand{Size: pages.SizeOf(onDevice), Pool: payer, Stream: snapshot.NoStream, Context: ctx}, func(bool) error {
		return st.Resume(payer, all, func() error { return fill(st, layouts, s.toRestore(st, group)) })
	})
}

// fill maps the pages of layouts and restores their contents. It maps in batches, while the copies
// into earlier batches run, because mapping everything first would make a wake a fifth slower.
// Pages with no contents come last, so that they too are mapped while the copies run.
func fill(st *heap.State, layouts []layout, saved transfers) (err error) {
	// A batch is small enough that the first copy starts soon, and copying one batch takes longer
	// than mapping the next.
	const pagesInBatch = 16
	var batches, empty []layout
	for _, l := range layouts {
		var with, without []pages.Binding
		for _, b := range l.bindings {
			if len(saved.appendWithin(nil, l.r.Span(b.Run()))) > 0 {
				with = append(with, b)
			} else {
				without = append(without, b)
			}
		}
		for bindings := range slices.Chunk(with, pagesInBatch) {
			batches = append(batches, layout{l.r, bindings})
		}
		empty = append(empty, layout{l.r, without})
	}
	// The home range's empty pages come last of all. Once mapped, those that no pool owns could be
	// released by any trim, so no step that can fail may follow.
	slices.Reverse(empty)
	batches = append(batches, empty...)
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
