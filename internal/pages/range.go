package pages

import (
	"slices"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/streams"
	"github.com/gpumem/gpumem/segments"
)

// Range is a run of addresses that is backed by pages on demand. Where the
// driver will not reserve it in one piece it is several extents, with one unused
// slot at the end of each so that no run crosses from one to the next.
type Range struct {
	// Backed are the units that have a page, and Owned those in a segment.
	Backed, Owned Units

	device  *streams.Device
	access  []cuda.Device
	space   *Space
	usual   int64 // the size of extent to ask for
	extents []extent
	slots   []slot // as far as any has been used
}

type extent struct {
	segments.Span
	units Run // without the unused slot
}

// NewRange returns a range with no addresses yet, whose memory the devices in
// access may use.
func NewRange(space *Space, usual int64, access []cuda.Device) *Range {
	return &Range{device: space.device, access: access, space: space, usual: RoundUp(usual, PageSize)}
}

// Extend adds a span from the range's space, of more than one slot.
func (r *Range) Extend(span segments.Span) {
	start := 0
	if n := len(r.extents); n > 0 {
		start = r.extents[n-1].units.End + UnitsPerPage
	}
	r.extents = append(r.extents, extent{span, Run{start, start + int(span.Size/UnitSize) - UnitsPerPage}})
}

// Base returns the first address, or 0.
func (r *Range) Base() cuda.DevicePtr {
	if len(r.extents) == 0 {
		return 0
	}
	return r.extents[0].Addr
}

// Span returns the addresses of a run.
func (r *Range) Span(run Run) segments.Span {
	e := &r.extents[0]
	for i := 1; run.Start >= e.units.End; i++ {
		e = &r.extents[i]
	}
	return segments.Span{Addr: e.Addr.Add(int64(run.Start-e.units.Start) * UnitSize), Size: run.Size()}
}

// Run returns the units that a span touches.
func (r *Range) Run(span segments.Span) Run {
	e := &r.extents[0]
	for i := 1; !e.Contains(span.Addr); i++ {
		e = &r.extents[i]
	}
	offset := int64(span.Addr - e.Addr)
	return Run{e.units.Start + int(offset/UnitSize), e.units.Start + int(RoundUp(offset+span.Size, UnitSize)/UnitSize)}
}

// Idle appends to dst[:0] the units that have a page and no owner.
func (r *Range) Idle(dst Units) Units { return r.Backed.Without(r.Owned, dst) }

// gaps yields the maximal runs of the extents that are not in taken.
func (r *Range) gaps(taken Units, yield func(Run)) {
	for _, e := range r.extents {
		at := e.units.Start
		for run := range taken.RunsIn(e.units) {
			yield(Run{at, run.Start})
			at = run.End
		}
		yield(Run{at, e.units.End})
	}
}

// Cheapest returns the run of n units, made of usable ones and ones with no
// page, that needs the fewest new units. Its start is a multiple of align.
func (r *Range) Cheapest(usable Units, n, align int) (best Run, err error) {
	taken := r.Backed.Without(usable, nil)
	for run := range r.Owned.Without(usable, nil).Runs() {
		taken.Add(run)
	}
	most := -1
	search := func(gap Run) {
		try := func(start int) {
			start = (max(min(start, gap.End-n), gap.Start) + align - 1) / align * align
			if run := (Run{start, start + n}); run.End <= gap.End {
				if have := usable.Count(run); have > most {
					best, most = run, have
				}
			}
		}
		if gap.Len() >= n {
			try(gap.Start)
			for run := range usable.RunsIn(gap) {
				try(run.Start)
				try(run.End - n)
			}
		}
	}
	if r.gaps(taken, search); most < 0 {
		if err = r.grow(Run{0, n}.Size()); err == nil {
			search(r.extents[len(r.extents)-1].units)
		}
	}
	return best, err
}

// EmptySlots returns the first n slots that have neither page nor owner.
func (r *Range) EmptySlots(n int) (slots []int, err error) {
	for i := 0; len(slots) < n; i++ {
		if i == len(r.extents) {
			if err := r.grow(PageSize); err != nil {
				return nil, err
			}
		}
		units := r.extents[i].units
		for slot := units.Start / UnitsPerPage; slot < units.End/UnitsPerPage && len(slots) < n; slot++ {
			if r.Backed.Count(SlotRun(slot))+r.Owned.Count(SlotRun(slot)) == 0 {
				slots = append(slots, slot)
			}
		}
	}
	return slots, nil
}

func (r *Range) grow(size int64) error {
	need := RoundUp(size, PageSize) + PageSize
	span, err := r.space.Take(need, max(need, r.usual))
	if err == nil {
		r.Extend(span)
	}
	return err
}

// Shrink gives back the addresses after the last slot that has been used.
func (r *Range) Shrink() {
	used := len(r.slots) * UnitsPerPage
	for i := range r.extents {
		e := &r.extents[i]
		e.units.End = max(e.units.Start, min(e.units.End, used))
		var rest segments.Span
		e.Span, rest = e.Split(e.units.Size())
		r.space.Give(rest)
	}
	r.extents = slices.DeleteFunc(r.extents, func(e extent) bool { return e.Size == 0 })
}

// Close gives back all addresses. Nothing may be mapped.
func (r *Range) Close() {
	r.slots = nil
	r.Shrink()
}
