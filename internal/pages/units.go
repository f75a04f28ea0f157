// Package pages manages a device's physical memory and its addresses, which are
// separate things.
//
// A [Store] holds physical pages within a limit. A [Space] hands out reserved
// addresses. A [Range] is a long run of such addresses, backed by pages on
// demand, whose 2 MiB units can change owner with no driver call.
//
// Nothing here takes a lock: the heap's lock guards it all.
package pages

import (
	"iter"
	"math/bits"
	"slices"
)

const (
	// UnitSize is the granularity of ownership, and the size of a small page.
	UnitSize = 2 << 20
	// PageSize is the size of a full page. Mapping costs the same whatever a
	// page's size, while half a page is wasted at each end of a hole.
	PageSize = 16 << 20
	// UnitsPerPage is the number of units in a slot, which is where one full
	// page or as many small ones can be mapped.
	UnitsPerPage = PageSize / UnitSize
)

// RoundUp rounds n up to a multiple of a power of two.
func RoundUp(n, multiple int64) int64 { return (n + multiple - 1) &^ (multiple - 1) }

// Run is the units of a Range from Start up to End. Positions count from the
// start of the range, so nothing that is decided on them depends on addresses.
type Run struct{ Start, End int }

// SlotRun returns the units of a slot.
func SlotRun(slot int) Run { return Run{slot * UnitsPerPage, (slot + 1) * UnitsPerPage} }

// Len returns the number of units.
func (r Run) Len() int { return r.End - r.Start }

// Size returns the number of bytes.
func (r Run) Size() int64 { return int64(r.Len()) * UnitSize }

// Overlap returns the units in both runs, with a length of 0 or less if none.
func (r Run) Overlap(o Run) Run { return Run{max(r.Start, o.Start), min(r.End, o.End)} }

// Units is a set of units, one bit each, which makes a slot one byte.
type Units []uint64

// mask returns the bits of r within a word.
func (r Run) mask(word int) uint64 {
	r = r.Overlap(Run{word * 64, word*64 + 64})
	return ^uint64(0) >> (64 - r.Len()) << (r.Start % 64)
}

// Add adds a run.
func (u *Units) Add(r Run) {
	if r.Len() <= 0 {
		return
	}
	if words := (r.End + 63) / 64; words > len(*u) {
		*u = append(*u, make(Units, words-len(*u))...)
	}
	for w := r.Start / 64; w*64 < r.End; w++ {
		(*u)[w] |= r.mask(w)
	}
}

// Remove removes a run.
func (u Units) Remove(r Run) {
	for w := r.Start / 64; w*64 < r.End && w < len(u); w++ {
		u[w] &^= r.mask(w)
	}
}

// Count returns how many units of r are in the set.
func (u Units) Count(r Run) (n int) {
	for w := r.Start / 64; w*64 < r.End && w < len(u); w++ {
		n += bits.OnesCount64(u[w] & r.mask(w))
	}
	return n
}

// Len returns the number of units in the set.
func (u Units) Len() (n int) {
	for _, w := range u {
		n += bits.OnesCount64(w)
	}
	return n
}

// Has reports whether a unit is in the set.
func (u Units) Has(unit int) bool { return unit/64 < len(u) && u[unit/64]>>(unit%64)&1 != 0 }

// Slot returns the units of a slot, the first as the lowest bit.
func (u Units) Slot(slot int) uint8 {
	if slot/8 >= len(u) {
		return 0
	}
	return uint8(u[slot/8] >> (slot % 8 * 8))
}

// HasSlot reports whether every unit of a slot is in the set.
func (u Units) HasSlot(slot int) bool { return u.Slot(slot) == 0xff }

// Without appends to dst[:0] the units that are not in other.
func (u Units) Without(other, dst Units) Units {
	dst = slices.Grow(dst[:0], len(u))[:len(u)]
	n := min(len(u), len(other))
	for i := range n {
		dst[i] = u[i] &^ other[i]
	}
	copy(dst[n:], u[n:])
	return dst
}

// KeepWholeSlots removes the units of slots that are only partly in the set.
func (u Units) KeepWholeSlots() {
	for i, w := range u {
		w &= w >> 4
		w &= w >> 2
		w &= w >> 1
		u[i] = w & 0x0101010101010101 * 0xff
	}
}

// seek returns the first unit from one on whose bit differs from flip's, or the
// end of the last word.
func (u Units) seek(from int, flip uint64) int {
	w := from / 64
	if w >= len(u) {
		return from
	}
	if rest := (u[w] ^ flip) >> (from % 64); rest != 0 {
		return from + bits.TrailingZeros64(rest)
	}
	for w++; w < len(u); w++ {
		if u[w] != flip {
			return w*64 + bits.TrailingZeros64(u[w]^flip)
		}
	}
	return len(u) * 64
}

// Runs yields the set's maximal runs in order.
func (u Units) Runs() iter.Seq[Run] { return u.RunsIn(Run{0, len(u) * 64}) }

// RunsIn yields the set's maximal runs within r, in order.
func (u Units) RunsIn(r Run) iter.Seq[Run] {
	return func(yield func(Run) bool) {
		end := min(r.End, len(u)*64)
		for at := u.seek(r.Start, 0); at < end; {
			stop := min(u.seek(at, ^uint64(0)), end)
			if !yield(Run{at, stop}) {
				return
			}
			at = u.seek(stop, 0)
		}
	}
}

// BestFit returns the first of the shortest runs that have at least n units.
func (u Units) BestFit(n int) (best Run, ok bool) {
	for r := range u.Runs() {
		if r.Len() == n {
			return r, true
		}
		if r.Len() > n && (!ok || r.Len() < best.Len()) {
			best, ok = r, true
		}
	}
	return best, ok
}
