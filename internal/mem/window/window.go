// Package window gives each graph its own range of addresses, called a window, over pages that the
// graphs of a pool share.
//
// While a capture is open, its window maps only shared pages. When the capture ends, the pages
// under its outputs are replaced with private pages, so that no other graph can overwrite the
// outputs. A graph records addresses and not pages, so the replacement does not affect it. The
// heap's lock guards everything here.
package window

import (
	"slices"

	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/internal/mem/place"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/segments"
)

// Window is one graph's addresses.
type Window struct {
	place.Region
	claims claims
	space  *pages.Space
	// unused are the addresses at the end of the window that it has not handed out yet. Both the
	// range and stitched buffers take their addresses from here, so a buffer has the same offset in
	// the window on every rank of a distributed job.
	unused segments.Span
}

// Open returns a window with no pages, and with addresses for more than the device holds.
func Open(shared *Shared, device *timeline.Device, space *pages.Space, index *segments.Index[arena.Owner]) (*Window, error) {
	span, err := space.Take(4*pages.UsualPageSize, 2*pages.RoundUp(device.Total, pages.UnitSize))
	if err != nil {
		return nil, err
	}
	if shared.windows == 0 {
		shared.full = shared.supply.FullPageSize()
	}
	shared.windows++
	w := &Window{space: space, unused: span, claims: claims{shared, map[position]struct{}{}, map[int64]int{}}}
	w.Init(pages.NewRange(device, w, span.Size), w, index)
	w.Permanent.Store(true)
	return w, w.Range.Extend(0) // which cannot fail, since the addresses are there
}

// Source returns where the window's scratch comes from.
func (w *Window) Source() pages.Source { return &w.claims }

// PageSize returns the size of the window's full pages.
func (w *Window) PageSize() int64 { return w.claims.full }

// Take implements [pages.Addresses]. The window's range first takes all addresses, since nobody
// knows how far it will grow. When a stitched buffer needs addresses, Take shortens the range to
// twice the length that it has used so far.
func (w *Window) Take(need, want int64) (span segments.Span, err error) {
	if w.unused.Size == 0 {
		w.unused = w.Range.Shorten(2 * w.Range.Used())
	}
	if need > w.unused.Size {
		return w.space.Take(need, want)
	}
	span, w.unused = w.unused.Split(min(want, w.unused.Size))
	return span, nil
}

// Give implements [pages.Addresses].
func (w *Window) Give(span segments.Span) { w.space.Give(span) }

// Settle lays the window out for good at the end of a capture. The units in outputs get private
// pages, and the other units in use get the lowest-numbered shared pages. Nothing has run in the
// window yet, so unmapping is safe.
//
// Settle itself only unmaps. The caller must then call fill to map the new pages, and may call fill
// again if it fails.
func (w *Window) Settle(outputs pages.Units) (fill func() error) {
	r := w.Range
	var kept, leaving []pages.Binding
	var shared, private []pages.Run
	for _, b := range r.Bindings(r.Backed()) {
		run := b.Run()
		// A page that is at most half used is replaced with pages of one unit, which saves memory.
		switch used, out := r.Owned().Count(run), outputs.Count(run); {
		case b.Page.Size == w.claims.full && out == 0 && used > run.Len()/2:
			kept = append(kept, b)
			continue
		case out == run.Len():
			private = append(private, run)
		default:
			for unit := run.Start; unit < run.End; unit++ {
				one := pages.Run{Start: unit, End: unit + 1}
				if outputs.Has(unit) {
					private = append(private, one)
				} else if r.Owned().Has(unit) {
					shared = append(shared, one)
				}
			}
		}
		leaving = append(leaving, b)
	}
	for _, b := range kept {
		if w.claims.shares[b.Page].number >= len(kept) { // it would leave a gap in the list
			leaving, shared = append(leaving, b), append(shared, b.Run())
		}
	}
	w.drop(leaving)
	return func() error {
		if _, err := r.Back(shared, w.claims.full, &w.claims); err != nil {
			return err
		}
		shared = nil
		if _, err := r.Back(private, w.claims.full, w.claims.supply); err != nil {
			return err
		}
		w.giveUnused()
		return nil
	}
}

func (w *Window) drop(bindings []pages.Binding) {
	w.Range.Unbind(bindings)
	w.claims.Put(pages.Pages(bindings)...)
}

// giveUnused gives back the addresses that the capture did not need.
func (w *Window) giveUnused() {
	w.space.Give(w.Range.Shorten(w.Range.Used()))
	w.space.Give(w.unused)
	w.unused = segments.Span{}
}

// DropIdle gives up the pages with no owned unit. The graph must be gone and its
// launches finished.
func (w *Window) DropIdle() { w.drop(w.Range.Bindings(w.Range.Idle())) }

// Loosen sets a new window up for lent work, which runs without a graph and so needs no mapping to
// be permanent. Such a window is never settled.
func (w *Window) Loosen() {
	w.Addresses = w.space
	w.Permanent.Store(false)
}

// DropUnshared gives up the idle pages that no other window maps. An idle page has no owned unit,
// so its work has finished. Unmapping a page that another window maps would free no memory.
func (w *Window) DropUnshared() {
	leaving := slices.DeleteFunc(w.Range.Bindings(w.Range.Idle()), func(b pages.Binding) bool { return w.claims.shares[b.Page].windows > 1 })
	w.Forget(leaving)
	w.drop(leaving)
}

// Close gives up all pages and addresses. All work must have finished.
func (w *Window) Close() {
	w.Mappings.Close()
	w.drop(w.Range.Bindings(w.Range.Backed()))
	w.giveUnused()
	w.Range.Close()
	w.claims.windows--
}

// Bytes returns how much shared and private memory the window maps.
func (w *Window) Bytes() (shared, private int64) {
	for _, b := range w.Range.Bindings(w.Range.Backed()) {
		if w.claims.shares[b.Page] != nil {
			shared += b.Page.Size
		} else {
			private += b.Page.Size
		}
	}
	return shared, private
}
