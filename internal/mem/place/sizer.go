package place

import "github.com/gpumem/gpumem/internal/mem/pages"

// A pageSizer chooses how large new pages may be, from how the range has grown.
//
// What is made for a huge buffer is soon cut up for others. While a program starts,
// some of those stay for good, such as an optimizer's state, and the gaps between them
// strand less in small pages. A program that has run for a while and then grows has met
// a larger input, and will stitch these pages again for the next one, which is quicker
// if they are large. So they start small, and double with each growth after a calm.
//
// Buffers that keep growing by a little, such as caches that are copied for each token,
// would fill the range with the smallest pages and need a new mapping each. The sign of
// this creep is growth with no more buffers than the last time. Growth is then rounded
// up, to a step that doubles.
type pageSizer struct {
	doublings int
	creeps    int // in a row
	// The arena that grew last, with its counts at that time.
	arena          uint64
	frees, buffers int64
}

const (
	// firstPage is a unit more than a power of two, since sizes just above one are common.
	firstPage = 18 << 20
	// firstHugePage takes its place under a buffer of hugeBuffer bytes or more.
	firstHugePage, hugeBuffer = 10 << 20, 1 << 30
	// However often pages have doubled, they stay within midPage or one part in
	// pagesInBuffer of their buffer, whichever is more.
	midPage, pagesInBuffer = 24 << 20, 16

	leastCalmFrees = 32
	// After freeCreeps, each creep doubles the step of growth, so many times at most.
	freeCreeps, stepDoublings = 8, 4
)

// step returns the bytes to which the job's growth should be rounded up.
func (s *pageSizer) step(j *Job) int64 {
	switch a := j.Arena; {
	case j.Tight:
		return unit
	case a.SharesPages || a.OwnsPagesOf != nil && a.Account.Limit() > 0: // the pool would pay for the surplus
		return max(j.Step, unit)
	}
	return max(j.Step, unit<<max(0, s.creeps-freeCreeps))
}

// grow notes a growth, and returns the size of its largest page.
func (s *pageSizer) grow(j *Job) int64 {
	a := j.Arena
	buffers, again := a.Counts().Allocs-a.Counts().Frees, a.Serial == s.arena
	// A calm is long enough to have replaced every live buffer.
	if again && a.Counts().Frees-s.frees > buffers+leastCalmFrees && firstHugePage<<s.doublings < pages.MaxPageSize {
		s.doublings++
	}
	if again && buffers <= s.buffers {
		s.creeps = min(s.creeps+1, freeCreeps+stepDoublings)
	} else {
		s.creeps = 0
	}
	s.arena, s.frees, s.buffers = a.Serial, a.Counts().Frees, buffers

	largest := int64(firstPage)
	if j.Size() >= hugeBuffer {
		largest = firstHugePage
	}
	largest = min(largest<<s.doublings, max(midPage, pages.RoundUp(j.Size()/pagesInBuffer, unit)))
	if a.OwnsPagesOf != nil { // what it strands counts against its own limit
		largest = min(largest, pages.LargestFor(a.Account, a.Account.Bytes()))
	}
	return largest
}
