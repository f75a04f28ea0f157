package heap

import "github.com/gpumem/gpumem/internal/mem/pages"

// A regrowth notices a program that trims again and again, such as after each step. Most of its time
// would go to mapping the same memory anew, so it grows back in large pages.
type regrowth struct {
	until   int64 // the count of misses at which the next trim is overdue, and that ends
	allocs  int64 // the count of allocations at the last trim
	trimmed bool
}

// missesPerPage is about how many cache misses take as long as to make, map and release one page.
const missesPerPage = 100

// noteTrim expects the next trim after about as many allocations as came before this one. Large pages can
// turn each allocation into a miss, so they do not pay if trims are far apart or release little.
func (st *State) noteTrim(released int64) {
	if released == 0 {
		return
	}
	last, allocs := st.regrowth, st.Stats().Allocs
	st.regrowth = regrowth{allocs: allocs, trimmed: true}
	if step := allocs - last.allocs; last.trimmed && step < missesPerPage*released/pages.UnitSize {
		st.regrowth.until = st.misses + 2*step
	}
}
