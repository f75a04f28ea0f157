package place

import "github.com/gpumem/gpumem/internal/mem/pages"

// A pageSizer chooses how large new pages may be, and how far growth is rounded up, from how the
// range has grown so far. It recognizes three patterns.
//
// Calm. A large buffer's memory is soon cut up for other buffers, and small pages strand less in
// the gaps between those. That matters most at start-up, when the memory of huge temporaries goes
// to buffers that stay for good, such as an optimizer's state. So pages start small. A program that
// grows again after a calm, a long time without growth, has met a larger input. It will stitch the
// new pages for later inputs too, which is quicker with large pages. So the page size doubles at
// each growth after a calm.
//
// Creep. Some buffers keep being replaced by slightly larger ones, such as a KV cache that is
// copied for each token. They would fill the range with the smallest pages, and each would need a
// new mapping. The sign of creep is growth with no more live buffers than at the last growth.
// Growth is then rounded up to a step, which doubles as the creep goes on.
//
// Pile. Buffers of a few MiB that are allocated with no free between them, such as a model's
// weights, would each get a page. Their growth is rounded up too, since the next buffers will use
// the surplus. Buffers of one unit are an exception, because only pages of one unit can pass to
// small buffers while their work is unfinished.
type pageSizer struct {
	// doublings is how often the page size has doubled after a calm.
	doublings int
	creeps    int // growths in a row that looked like creep
	piled     int // growths in a row with no free between them
	// The Serial of the arena that grew last, with its counts of frees and live buffers at that time.
	arena          uint64
	frees, buffers int64
}

const (
	// A buffer is huge if it is larger than both maxStep and 1/hugeParts of the range's memory.
	hugeParts = 4

	leastCalmFrees = 32
	// After freeCreeps creeps in a row, each further creep doubles the step of growth, at most
	// stepDoublings times.
	freeCreeps, stepDoublings = 8, 4
	maxStep                   = unit << stepDoublings
	// However often the page size has doubled, a page larger than maxStep is at most
	// 1/pagesInBuffer of its buffer.
	pagesInBuffer = 16
	// A pile's growth is rounded up from its leastPile-th growth on, to a step that doubles at
	// every second growth.
	leastPile = 4
)

// step returns the bytes to which the job's growth should be rounded up.
func (s *pageSizer) step(j *Job) int64 {
	switch a := j.Arena; {
	case j.Tight || j.OnHost:
		return unit
	case a.SharesPages || a.OwnsPagesOf != nil && a.Account.Limit() > 0: // the pool would pay for the surplus
		return max(j.Step, unit)
	case s.hasPile(j) && j.Size() > unit && j.Size() <= maxUnstitched:
		return max(j.Step, unit<<min(s.piled/2, stepDoublings))
	}
	return max(j.Step, unit<<max(0, s.creeps-freeCreeps))
}

// hasSurplus reports whether the range's idle bytes look like the surplus that rounding has added
// for the next buffers of a pile.
func (s *pageSizer) hasSurplus(j *Job, idle int64) bool {
	return !j.Tight && s.hasPile(j) && idle < maxStep
}

// hasPile reports whether the job continues a pile that is long enough for its growth to be rounded up.
func (s *pageSizer) hasPile(j *Job) bool { return s.piled >= leastPile && s.piling(j) }

// piling reports whether the job's arena grew last, and has freed nothing since.
func (s *pageSizer) piling(j *Job) bool {
	return j.Arena.Serial == s.arena && j.Arena.Counts().Frees == s.frees
}

// grow records that the range grows for a job, and returns the largest size for the new pages.
// backed is the units that have pages already.
func (s *pageSizer) grow(j *Job, backed pages.Units) int64 {
	a := j.Arena
	buffers, again := a.Counts().Allocs-a.Counts().Frees, a.Serial == s.arena
	// It was a calm if there have been enough frees since the last growth to replace every live buffer.
	if again && a.Counts().Frees-s.frees > buffers+leastCalmFrees && pages.UsualPageSize<<s.doublings < pages.MaxPageSize {
		s.doublings++
	}
	if again && buffers <= s.buffers {
		s.creeps = min(s.creeps+1, freeCreeps+stepDoublings)
	} else {
		s.creeps = 0
	}
	if s.piled++; !s.piling(j) {
		s.piled = 0
	}
	s.arena, s.frees, s.buffers = a.Serial, a.Counts().Frees, buffers

	largest := int64(pages.UsualPageSize) << s.doublings
	switch {
	case s.creeps > freeCreeps: // no buffer of this size will come again
		largest = pages.UsualPageSize
	case j.Size() <= pages.UsualPageSize: // one page covers the buffer and any surplus from rounding
		largest = maxStep
	case j.Regrowing:
		largest = max(largest, RegrownPageSize)
	case s.doublings == 0 && j.Size() > max(backed.Size()/hugeParts, maxStep):
		largest /= 2
	default:
		largest = min(largest, max(maxStep, pages.RoundUp(j.Size()/pagesInBuffer, unit)))
	}
	if a.OwnsPagesOf != nil { // stranded bytes count against the pool's own limit
		largest = min(largest, pages.LargestFor(a.Account, a.Account.Bytes()))
	}
	return largest
}
