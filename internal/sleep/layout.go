package sleep

import (
	"context"

	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/pages"
	"github.com/gpumem/gpumem/snapshot"
)

// A layout is pages and their places in one range.
type layout struct {
	r        *pages.Range
	bindings []pages.Binding
}

// layouts returns where the pool's pages are: in the home range, and in its graphs'
// windows.
func (s *Sleeper) layouts(st *heap.State, p *heap.Pool) []layout {
	home := st.Home.Range
	var units pages.Units
	for seg := range st.Arenas.Segments() {
		if a := seg.Owner.Arena; a.Account == &p.Account && heap.CacheOf(a).Graph == 0 {
			units.Add(home.Run(seg.Span))
		}
	}
	layouts := []layout{{home, home.Bindings(units)}}
	for _, r := range s.graphs.Windows(st, p) {
		layouts = append(layouts, layout{r, r.Bindings(r.Backed)})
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
	for _, page := range all {
		st.Store.Suspend(page)
	}
}

// resume gives memory to all the pages of layouts and maps them, or to none.
func resume(ctx context.Context, st *heap.State, p *heap.Pool, layouts []layout) error {
	all, size := distinctPages(layouts)
	return st.Satisfy(heap.Demand{Size: size, Pool: p, Stream: snapshot.NoStream, Context: ctx, Try: func(bool) error {
		st.Evict(size - st.Store.Spare(nil))
		if err := st.Store.Resume(all, nil); err != nil {
			return err
		}
		for i, l := range layouts {
			if err := l.r.Bind(l.bindings); err != nil {
				suspend(st, layouts, i)
				return err
			}
		}
		return nil
	}})
}
