// Package window gives each graph its own addresses over its pool's pages.
//
// While a capture is open, its window maps only shared pages. When it ends, the
// pages under its outputs are exchanged for private ones, so that no other
// graph can write to them. A graph holds addresses and not pages, so it does not
// notice. The heap's lock guards everything here.
package window

import (
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/arena"
	"github.com/gpumem/gpumem/internal/pages"
	"github.com/gpumem/gpumem/internal/place"
	"github.com/gpumem/gpumem/segments"
)

// Window is one graph's addresses.
type Window struct {
	place.Region
	claims claims
	space  *pages.Space
	// aliases are the addresses left for stitched buffers. They follow the
	// range's, so a stitched buffer too has the same offset on every rank.
	aliases segments.Span
}

// Open returns a window with addresses for about size bytes, and no pages.
func Open(shared *Shared, space *pages.Space, index *segments.Index[arena.Owner], size int64, access []cuda.Device) (*Window, error) {
	span, err := space.Take(4*pages.PageSize, 2*pages.RoundUp(size, 2*pages.PageSize))
	if err != nil {
		return nil, err
	}
	w := &Window{space: space, claims: claims{shared, map[position]struct{}{}, map[int64]int{}}}
	w.Range, w.Addresses, w.Index, w.Permanent = pages.NewRange(space, size, access), w, index, true
	span, w.aliases = span.Split(pages.RoundUp(span.Size/2, pages.PageSize))
	w.Range.Extend(span)
	return w, nil
}

// Source returns where the window's scratch comes from.
func (w *Window) Source() pages.Source { return &w.claims }

// Take returns addresses for a stitched buffer.
func (w *Window) Take(need, want int64) (span segments.Span, err error) {
	if need > w.aliases.Size {
		return w.space.Take(need, want)
	}
	span, w.aliases = w.aliases.Split(need)
	return span, nil
}

// Give takes back addresses from Take.
func (w *Window) Give(span segments.Span) { w.space.Give(span) }

// Settle ends the capture: the units in outputs get private pages, and the rest
// of what was used keeps the first shared ones. Nothing has run in the window
// yet, so unmapping is safe. The window has gaps until fill has succeeded, which
// may be tried again after a failure.
func (w *Window) Settle(outputs pages.Units) (fill func() error) {
	r := w.Range
	var kept, leaving []pages.Binding
	var shared, private wanted
	for _, b := range r.Bindings(r.Backed) {
		run := b.Run()
		// A page that is at most half used is cheaper as small ones.
		switch used, out := r.Owned.Count(run), outputs.Count(run); {
		case b.Page.Size == pages.PageSize && out == 0 && used > run.Len()/2:
			kept = append(kept, b)
			continue
		case out == run.Len():
			private.add(b.Unit, b.Page.Size)
		default:
			for unit := run.Start; unit < run.End; unit++ {
				if outputs.Has(unit) {
					private.add(unit, pages.UnitSize)
				} else if r.Owned.Has(unit) {
					shared.add(unit, pages.UnitSize)
				}
			}
		}
		leaving = append(leaving, b)
	}
	for _, b := range kept {
		if w.claims.shares[b.Page].number >= len(kept) { // it would leave a gap in the list
			leaving = append(leaving, b)
			shared.add(b.Unit, b.Page.Size)
		}
	}
	w.drop(leaving)
	return func() error {
		if err := r.Fill(shared.bindings, shared.sizes, &w.claims); err != nil {
			return err
		}
		shared = wanted{}
		if err := r.Fill(private.bindings, private.sizes, w.claims.supply); err != nil {
			return err
		}
		w.shrink()
		return nil
	}
}

type wanted struct {
	bindings []pages.Binding
	sizes    []int64
}

func (w *wanted) add(unit int, size int64) {
	w.bindings, w.sizes = append(w.bindings, pages.Binding{Unit: unit}), append(w.sizes, size)
}

func (w *Window) drop(bindings []pages.Binding) {
	w.Range.Unbind(bindings)
	w.claims.Put(pages.Pages(bindings)...)
}

func (w *Window) shrink() {
	w.Range.Shrink()
	w.space.Give(w.aliases)
	w.aliases = segments.Span{}
}

// DropIdle gives up the pages with no owned unit. The graph must be gone and its
// launches finished.
func (w *Window) DropIdle() { w.drop(w.Range.Bindings(w.Range.Idle(nil))) }

// Close gives up all pages and addresses. All work must have finished.
func (w *Window) Close() {
	w.Mappings.Close()
	w.drop(w.Range.Bindings(w.Range.Backed))
	w.shrink()
	w.Range.Close()
}

// Bytes returns how much shared and private memory the window maps.
func (w *Window) Bytes() (shared, private int64) {
	for _, b := range w.Range.Bindings(w.Range.Backed) {
		if w.claims.shares[b.Page] != nil {
			shared += b.Page.Size
		} else {
			private += b.Page.Size
		}
	}
	return shared, private
}
