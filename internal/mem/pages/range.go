package pages

import (
	"math/bits"
	"slices"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/segments"
)

// Range is a run of addresses that is backed by pages on demand. If the driver cannot reserve the
// addresses in one piece, the range consists of several pieces, called extents. The last unit of
// each extent is never used, so that no run crosses from one extent to the next.
type Range struct {
	device    *timeline.Device
	access    []cuda.Device
	addresses Addresses
	usual     int64 // the size of extent to ask for
	extents   []extent
	backed    Units                  // the units that have a page
	owned     Units                  // the units in a segment
	dormant   Units                  // the units whose page is suspended until a wake
	idle      Units                  // the units with device memory and no owner; its last word is never 0
	idleUnits int                    // the number of units in idle
	fine      Units                  // the units whose page is one unit long
	host      Units                  // the units whose page is in the host's memory, which are never idle
	intact    Units                  // the units of the pages that must not be split between buffers
	vacant    Units                  // the units of the extents that have no page
	slots     []*[slotsPerChunk]slot // nil where no unit has had a page
	used      int
	tails     int64 // the sum of the slots' tails
}

type extent struct {
	segments.Span
	units Run // without the unused one
}

// NewRange returns a range with no addresses yet, whose memory the device and its
// peers may use. It takes addresses usual bytes at a time.
func NewRange(device *timeline.Device, addresses Addresses, usual int64) *Range {
	return &Range{device: device, access: device.Access(), addresses: addresses, usual: RoundUp(usual, UnitSize)}
}

// UsualExtent returns how many bytes of addresses the range takes at a time.
func (r *Range) UsualExtent() int64 { return r.usual }

// Extend adds an extent with room for at least n units.
func (r *Range) Extend(n int) error {
	need := int64(n+1) * UnitSize
	span, err := r.addresses.Take(need, max(need, r.usual))
	if err != nil {
		return err
	}
	start := 0
	if last := len(r.extents) - 1; last >= 0 {
		start = r.extents[last].units.End + 1
	}
	units := Run{start, start + int(span.Size/UnitSize) - 1}
	r.extents = append(r.extents, extent{span, units})
	r.vacant.Add(units)
	return nil
}

// Base returns the first address, or 0.
func (r *Range) Base() cuda.DevicePtr { return r.FirstExtent().Addr }

// Contains reports whether an address is in the range.
func (r *Range) Contains(p cuda.DevicePtr) bool {
	return slices.ContainsFunc(r.extents, func(e extent) bool { return e.Contains(p) })
}

// FirstExtent returns the addresses that were reserved first, which are usually all.
func (r *Range) FirstExtent() segments.Span {
	if len(r.extents) == 0 {
		return segments.Span{}
	}
	return r.extents[0].Span
}

// Span returns the addresses of a run.
func (r *Range) Span(run Run) segments.Span {
	e := &r.extents[0]
	for i := 1; run.Start >= e.units.End; i++ {
		e = &r.extents[i]
	}
	return segments.Span{Addr: e.Addr.Add(int64(run.Start-e.units.Start) * UnitSize), Size: run.Size()}
}

// Position returns how many bytes into the range an address is.
func (r *Range) Position(p cuda.DevicePtr) int64 {
	e := &r.extents[0]
	for i := 1; !e.Contains(p); i++ {
		e = &r.extents[i]
	}
	return int64(e.units.Start)*UnitSize + int64(p-e.Addr)
}

// Run returns the units that a span touches.
func (r *Range) Run(span segments.Span) Run {
	at := r.Position(span.Addr)
	return Run{int(at / UnitSize), UnitsFor(at + span.Size)}
}

// Backed returns the units that have a page. The caller must not change them.
func (r *Range) Backed() Units { return r.backed }

// Owned returns the units that are in a segment. The caller must not change them.
func (r *Range) Owned() Units { return r.owned }

// Fine returns the units whose page is one unit long. The caller must not change them.
func (r *Range) Fine() Units { return r.fine }

// Host returns the units whose page is in the host's memory. The caller must not change them.
func (r *Range) Host() Units { return r.host }

// IdleHost appends to dst[:0] the units that have host memory and no owner.
func (r *Range) IdleHost(dst Units) Units {
	dst = r.host.Without(r.owned, dst)
	return dst.Without(r.dormant, dst)
}

// Intact returns the units that [Range.KeepIntact] has marked. The caller must not change them.
func (r *Range) Intact() Units { return r.intact }

// KeepIntact marks a run of pages as intact, which means that no page may be split between buffers.
// The mark lasts until the pages are unbound.
func (r *Range) KeepIntact(run Run) { r.intact.Add(run) }

// AllowSplit undoes KeepIntact.
func (r *Range) AllowSplit(run Run) {
	r.intact.Remove(run)
	r.intact.shorten()
	r.NoteTail(run, 0)
}

// NoteTail records that a buffer takes a run of intact pages, and leaves the given number of bytes
// unused at the end. Those bytes are the buffer's tail.
func (r *Range) NoteTail(run Run, bytes int64) {
	for unit := run.Start; unit < run.End; unit++ {
		r.tails -= r.slot(unit).tail
		r.slot(unit).tail = 0
	}
	r.slot(run.End - 1).tail = bytes
	r.tails += bytes
}

// Tails returns an upper bound on the bytes that buffers leave unused on intact pages. The range is
// not told of frees, so a tail counts until its page is taken again or unbound.
func (r *Range) Tails() int64 { return r.tails }

// Own records that a run has become part of a segment.
func (r *Range) Own(run Run) {
	r.owned.Add(run)
	r.noteIdle(run)
}

// Disown undoes Own.
func (r *Range) Disown(run Run) {
	r.owned.Remove(run)
	r.noteIdle(run)
}

// noteIdle brings idle up to date after a change to a run.
func (r *Range) noteIdle(run Run) {
	for w := run.Start / 64; w*64 < run.End; w++ {
		word := r.backed.word(w) &^ r.owned.word(w) &^ r.dormant.word(w) &^ r.host.word(w)
		if old := r.idle.word(w); word != old {
			r.idle.extend(w + 1)
			r.idle[w], r.idleUnits = word, r.idleUnits+bits.OnesCount64(word)-bits.OnesCount64(old)
		}
	}
	r.idle.shorten()
}

// Dormant returns the units that [Range.MarkDormant] has marked. The caller must not change them.
func (r *Range) Dormant() Units { return r.dormant }

// MarkDormant keeps suspended pages from counting as idle memory, until they are bound again or unbound.
func (r *Range) MarkDormant(bindings []Binding) {
	for _, b := range bindings {
		r.dormant.Add(b.Run())
		r.noteIdle(b.Run())
	}
}

// Idle returns the units that have device memory and no owner. The caller must not change them.
func (r *Range) Idle() Units { return r.idle }

// IdleBytes returns the size of [Range.Idle].
func (r *Range) IdleBytes() int64 { return int64(r.idleUnits) * UnitSize }

// VacantFrom returns how many consecutive units have no page, starting at unit.
func (r *Range) VacantFrom(unit int) int { return r.vacant.RunEnd(unit) - unit }

// Vacancy returns the first n consecutive units that have no page, at or after unit from. If there
// are none, it extends the range.
func (r *Range) Vacancy(n, from int) (Run, error) {
	for {
		for run := range r.vacant.LongRuns(n) {
			if start := max(run.Start, from); start+n <= run.End {
				return Run{start, start + n}, nil
			}
		}
		if err := r.Extend(n); err != nil {
			return Run{}, err
		}
	}
}

// Vacancies is Vacancy for units that need not be in a row.
func (r *Range) Vacancies(n int) (runs []Run, err error) {
	for r.vacant.Len() < n {
		if err := r.Extend(1); err != nil {
			return nil, err
		}
	}
	for run := range r.vacant.Runs() {
		if n == 0 {
			break
		}
		run.End = min(run.End, run.Start+n)
		runs, n = append(runs, run), n-run.Len()
	}
	return runs, nil
}

// Used returns the number of units up to the last one that has had a page.
func (r *Range) Used() int { return r.used }

// Shorten cuts the last extent off at unit end, and returns the addresses that this frees. end must
// be at least [Range.Used].
func (r *Range) Shorten(end int) (rest segments.Span) {
	if len(r.extents) == 0 {
		return rest
	}
	e := &r.extents[len(r.extents)-1]
	end = min(max(end, e.units.Start), e.units.End)
	r.vacant.Remove(Run{end, e.units.End})
	e.units.End = end
	e.Span, rest = e.Split(e.units.Size() + UnitSize)
	return rest
}

// Close gives back all addresses. Nothing may be mapped.
func (r *Range) Close() {
	for _, e := range r.extents {
		r.addresses.Give(e.Span)
	}
	r.extents, r.owned, r.vacant, r.slots, r.used = nil, nil, nil, nil, 0
}
