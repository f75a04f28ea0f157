// Package pages manages a device's physical memory and its virtual addresses, which the driver
// hands out separately.
//
// A [Page] is one allocation of physical memory, and a [Store] holds all pages within the limits. A [Space]
// hands out reserved addresses. A [Range] is a long run of those addresses, under which pages are mapped on
// demand. A range is divided into 2 MiB units, which can pass from one arena to another with no driver
// call. A page covers one or more units, and new pages get smaller as memory runs short.
//
// The heap's lock guards everything here except a [Meter].
package pages

import (
	"iter"
	"math/bits"
	"slices"
)

// UnitSize is the granularity of ownership, and the size of the smallest page.
const UnitSize = 2 << 20

// RoundUp rounds n up to a multiple of a power of two.
func RoundUp(n, multiple int64) int64 { return (n + multiple - 1) &^ (multiple - 1) }

// UnitsFor returns the fewest units that hold so many bytes.
func UnitsFor(bytes int64) int { return int(RoundUp(bytes, UnitSize) / UnitSize) }

// Run is the units of a Range from Start up to, but not including, End. Units are numbered from the
// start of the range, so no decision about them depends on which addresses the driver picked.
type Run struct{ Start, End int }

// Len returns the number of units.
func (r Run) Len() int { return r.End - r.Start }

// Size returns the number of bytes.
func (r Run) Size() int64 { return int64(r.Len()) * UnitSize }

// Overlap returns the units in both runs, with a length of 0 or less if none.
func (r Run) Overlap(o Run) Run { return Run{max(r.Start, o.Start), min(r.End, o.End)} }

// Units is a set of units, one bit each.
type Units []uint64

// mask returns the bits of r within a word.
func (r Run) mask(word int) uint64 {
	r = r.Overlap(Run{word * 64, word*64 + 64})
	return ^uint64(0) >> (64 - r.Len()) << (r.Start % 64)
}

// word returns the bits of 64 units.
func (u Units) word(w int) uint64 {
	if w < len(u) {
		return u[w]
	}
	return 0
}

// extend grows the set to at least the given number of words.
func (u *Units) extend(words int) {
	if words > len(*u) {
		had := len(*u)
		*u = slices.Grow(*u, words-had)[:words]
		clear((*u)[had:])
	}
}

// shorten drops the empty words at the end, so that an empty set has a length of 0.
func (u *Units) shorten() {
	for len(*u) > 0 && (*u)[len(*u)-1] == 0 {
		*u = (*u)[:len(*u)-1]
	}
}

// Add adds a run.
func (u *Units) Add(r Run) {
	if r.Len() <= 0 {
		return
	}
	u.extend((r.End + 63) / 64)
	for w := r.Start / 64; w*64 < r.End; w++ {
		(*u)[w] |= r.mask(w)
	}
}

// Remove removes a run.
func (u *Units) Remove(r Run) {
	for w := r.Start / 64; w*64 < r.End && w < len(*u); w++ {
		(*u)[w] &^= r.mask(w)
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

// Size returns the number of bytes in the set.
func (u Units) Size() int64 { return int64(u.Len()) * UnitSize }

// Has reports whether a unit is in the set.
func (u Units) Has(unit int) bool { return u.word(unit/64)>>(unit%64)&1 != 0 }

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

// Within appends to dst[:0] the units that are in other too.
func (u Units) Within(other, dst Units) Units {
	dst = dst[:0]
	for i := range min(len(u), len(other)) {
		dst = append(dst, u[i]&other[i])
	}
	return dst
}

// seek returns the first unit at or after from whose bit differs from the bits of flip, or the end
// of the last word.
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

// RunEnd returns the first unit at or after from that is not in the set.
func (u Units) RunEnd(from int) int { return u.seek(from, ^uint64(0)) }

// RunStart returns where the set's run that ends at end begins. That is end itself
// if the unit before end is not in the set.
func (u Units) RunStart(end int) int {
	for end > 0 && end <= len(u)*64 {
		inWord := (end-1)%64 + 1
		n := bits.LeadingZeros64(^(u[(end-1)/64] << (64 - inWord)))
		if end -= n; n < inWord {
			break
		}
	}
	return end
}

// Before returns the set's last unit below end, or -1.
func (u Units) Before(end int) int {
	for w := min((end+63)/64, len(u)) - 1; w >= 0; w-- {
		if word := u[w] & (Run{0, end}).mask(w); word != 0 {
			return w*64 + bits.Len64(word) - 1
		}
	}
	return -1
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

// LongRuns yields the maximal runs of at least n units, in order. It passes over
// shorter ones a word at a time, so thousands of them cost little.
func (u Units) LongRuns(n int) iter.Seq[Run] {
	return func(yield func(Run) bool) {
		for at := u.seek(0, 0); at < len(u)*64; at = u.seek(at, 0) {
			starts := u.startsOf(min(n, 64), at/64) >> (at % 64)
			if starts == 0 {
				at = at&^63 + 64
				continue
			}
			run := Run{Start: at + bits.TrailingZeros64(starts)}
			run.End = u.RunEnd(run.Start)
			if run.Len() >= n && !yield(run) {
				return
			}
			at = run.End
		}
	}
}

// startsOf returns a mask of the units in a word that begin n consecutive units of the set. n is at
// most 64.
func (u Units) startsOf(n, word int) uint64 {
	low, high := u[word], u.word(word+1)
	for have := 1; have < n && low != 0; {
		step := min(have, n-have)
		low &= low>>step | high<<(64-step)
		high &= high >> step
		have += step
	}
	return low
}

// Gaps returns the parts of a run that are not in the set.
func (u Units) Gaps(within Run) (runs []Run) {
	at := within.Start
	for run := range u.RunsIn(within) {
		if run.Start > at {
			runs = append(runs, Run{at, run.Start})
		}
		at = run.End
	}
	if at < within.End {
		runs = append(runs, Run{at, within.End})
	}
	return runs
}
