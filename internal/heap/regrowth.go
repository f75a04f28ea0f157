package heap

import (
	"slices"

	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/internal/mem/pages"
)

// A regrowth notices a program that trims again and again, such as after each step. Most of its time
// would go to mapping the same memory anew, so it grows back in large pages.
type regrowth struct {
	// The regrowth ends at either of these counts, of misses and of a cache's allocations. The next trim is then overdue.
	until, untilAllocs int64
	// These are the count of allocations, the live bytes and the bytes released, at the last trim.
	allocs, live, released int64
	step                   int64 // the allocations between the last two trims, or 0 if those were not around a step
	// eager lets a fuzzer's short scripts begin a regrowth at any second trim.
	eager bool
	// maxTails is half the room that the program's peak has left so far. Buffers on intact pages
	// may waste that much, and a step that has fitted before still fits.
	maxTails int64
}

// missesPerPage is about how many misses on intact pages take as long as to make, map and release one page.
const missesPerPage = 10

// noteTrim expects the next trim after about as many allocations as came before this one, if the last two intervals
// look like steps: they are of like length, and either the same weights stay live through them or they release the same bytes.
// Trims at a program's start, or between the models of a sweep, are not so. Large pages can turn each allocation into a miss, so they also do
// not pay if trims are far apart or release little.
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

// regrowing reports whether a cache is to grow in large pages. A budget has no room for them, and its
// warm-up would count the intact pages that smaller buffers pass over as memory that it needs.
func (st *State) regrowing(c *Cache) bool {
	return st.misses < st.regrowth.until && c.Counts().Allocs < st.regrowth.untilAllocs && st.workingSet == 0 && st.eagerPools.Meter() == nil
}

// splitIntact turns the free intact pages that c's stream may use at once into ordinary ones, and reports
// whether there were any. A shortage would rather release them, since ordinary pages can strand memory. But
// that takes a wait for their work, and nobody may wait for a stream that follows a collective.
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
