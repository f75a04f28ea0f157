package heap

import (
	"slices"

	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/internal/mem/pages"
)

// A regrowth detects a program that trims again and again, such as after each step. Such a
// program would spend most of its time mapping the same memory anew, so the heap grows back in
// large pages, which take fewer driver calls.
type regrowth struct {
	// The regrowth ends when the heap's misses reach until, or a cache's allocations reach
	// untilAllocs. By then the next trim is overdue.
	until, untilAllocs int64
	// These are the count of allocations, the live bytes and the bytes released, at the last trim.
	allocs, live, released int64
	step                   int64 // the allocations between the last two trims, or 0 if that interval did not look like a step
	// eager lets a fuzzer's short scripts begin a regrowth at any second trim.
	eager bool
	// maxTails bounds the bytes that buffers on intact pages may waste at their ends. It is half of
	// the room that was left at the program's peak, so a step that has fitted before still fits.
	maxTails int64
}

// missesPerPage is about how many misses on intact pages cost as much time as making, mapping
// and releasing one page.
const missesPerPage = 10

// noteTrim starts a regrowth if the last two intervals between trims look like steps of a
// loop. They must have similar numbers of allocations, and either similar live bytes (the
// weights) or the same bytes released. That rules out trims at a program's start, or between
// the models of a sweep.
//
// Large pages can turn every allocation into a miss, so no regrowth starts if trims are far
// apart or release little.
func (st *State) noteTrim(released int64) {
	if released == 0 {
		return
	}
	const unevenSteps, unevenWeights, mostPerWeight = 4, 2, 64
	last, stats := st.regrowth, st.Totals()
	st.regrowth = regrowth{allocs: stats.Allocs, live: stats.Live, released: released, eager: last.eager, maxTails: (st.store.Capacity() - stats.PeakLive) / 2}
	keptLittle := released > mostPerWeight*stats.Live
	if keptLittle { // what comes next may be a new program
		st.home.ForgetGrowth()
	}
	alike := func(x, y, factor int64) bool { return max(x, y) <= factor*min(x, y) }
	repeats := !keptLittle && alike(stats.Live, last.live, unevenWeights) || released == last.released
	step := stats.Allocs - last.allocs
	if last.allocs == 0 || !repeats && !last.eager || step >= missesPerPage*released/pages.UnitSize {
		return
	}
	if st.regrowth.step = step; last.eager || alike(step, last.step, unevenSteps) {
		st.regrowth.until, st.regrowth.untilAllocs = st.misses+2*step, stats.Allocs+unevenSteps*step
	}
}

// regrowing reports whether a cache should grow in large pages. It never should under a
// budget, which leaves no room for them. Nor should it during a budget's warm-up, which would
// count as needed the free intact pages that smaller buffers skip.
func (st *State) regrowing(c *Cache) bool {
	return st.misses < st.regrowth.until && c.Counts().Allocs < st.regrowth.untilAllocs && st.workingSet == 0 && st.eagerPools.Meter() == nil
}

// splitIntact turns the free intact pages that c's stream may use at once into ordinary pages,
// and reports whether there were any. An intact page is one that no two buffers share.
//
// Releasing those pages would be better, since ordinary pages can strand memory. But that means
// waiting for their work, which is not allowed if their stream is waiting for a collective.
func (st *State) splitIntact(c *Cache) (split bool) {
	home := st.home.Range
	for _, donor := range append(st.neighbours(c, true), c) {
		donor.Exclusive(func() {
			holes := slices.DeleteFunc(slices.Collect(st.holesByAge(donor)), func(hole arena.Hole) bool {
				return hole.Class != blocks.Intact || donor != c && !donor.After(hole).Precedes(c.Line().ForMemory())
			})
			donor.Reclassify(holes, blocks.Large)
			for _, hole := range holes {
				home.AllowSplit(home.Outer(home.Run(hole.Span)))
				split = true
			}
		})
	}
	return split
}
