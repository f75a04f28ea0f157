package pages

import (
	"iter"
	"slices"
	"sync/atomic"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/segments"
)

// Handle returns the driver's handle of the page, or 0 while its pool sleeps.
func (p *Page) Handle() cuda.MemHandle { return p.handle }

var lastSerial atomic.Uint64

// Serial returns a number that identifies the page's memory for the life of the process. A handle
// cannot do that, because the driver reuses handles.
func (p *Page) Serial() uint64 { return p.serial }

// Under yields the pages that a span touches, in order, up to the first gap.
func (r *Range) Under(span segments.Span) iter.Seq[Binding] {
	return func(yield func(Binding) bool) {
		run := r.Run(span)
		for unit := run.Start; unit < run.End && r.backed.Has(unit); unit = r.PageAt(unit).End {
			if !yield(r.slot(unit).Binding) {
				return
			}
		}
	}
}

// Grant gives a peer device access to the range's pages at all their addresses, including pages
// that are mapped later. The caller is inside the device's Do.
func (r *Range) Grant(peer cuda.Device) error {
	if slices.Contains(r.access, peer) {
		return nil
	}
	for _, span := range spans(r.everywhere(r.Bindings(r.backed))) {
		if err := r.device.Driver.MemSetAccess(span.Addr, span.Size, []cuda.Device{peer}); err != nil {
			return err
		}
	}
	r.access = append(slices.Clip(r.access), peer)
	return nil
}
