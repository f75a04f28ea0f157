package place

import "github.com/gpumem/gpumem/internal/mem/pages"

// A pageSizer chooses how large new pages may be, from how the range has grown.
//
// A large buffer's memory is soon cut up for others, and the gaps between those strand
// less in small pages. That matters most for the huge temporaries of a program that is starting,
// whose memory goes to buffers that stay for good, such as an optimizer's state. A program that has
// run for a while and then grows has met a larger input, and will stitch these pages again for the
// next one, which is quicker if they are large. So they double with each growth after a calm.
//
// Buffers that keep growing by a little, such as caches that are copied for each token,
// would fill the range with the smallest pages and need a new mapping each. The sign of
// this creep is growth with no more buffers than the last time. Growth is then rounded
// up, to a step that doubles.
//
// Buffers of a few MiB that pile up with no free between them, such as a model's weights, would get
// a page each. Their growth is rounded up too, since the next ones will use the surplus. Those of one unit
// are left out: only pages of that size can go on to small buffers while their work is unfinished.
type pageSizer struct {
	doublings int
	creeps    int // in a row
	piled     int // growths in a row with no free between them
	// The arena that grew last, with its counts at that time.
	arena          uint64
	frees, buffers int64
}

const (
	// A buffer is huge if it is more than one part in so many of the range's memory, and more than maxStep.
	hugeParts = 4

	leastCalmFrees = 32
	// After freeCreeps, each creep doubles the step of growth, so many times at most.
	freeCreeps, stepDoublings = 8, 4
	maxStep                   = unit << stepDoublings
	// However often pages have doubled, one above maxStep is at most one part in so many of its buffer.
	pagesInBuffer = 16
	// From leastPile growths on, every second one doubles the step.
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

// hasSurplus reports whether so many idle bytes are just what rounding has added for the next buffers of a pile.
func (s *pageSizer) hasSurplus(j *Job, idle int64) bool {
	return !j.Tight && s.hasPile(j) && idle < maxStep
}

// hasPile reports whether the job continues a pile that is long enough for its growth to be rounded up.
func (s *pageSizer) hasPile(j *Job) bool { return s.piled >= leastPile && s.piling(j) }

// piling reports whether the job's arena grew last, and has freed nothing since.
func (s *pageSizer) piling(j *Job) bool {
	return j.Arena.Serial == s.arena && j.Arena.Counts().Frees == s.frees
}

// grow notes a growth of a range whose backed units have pages, and returns the size of its largest page.
func (s *pageSizer) grow(j *Job, backed pages.Units) int64 {
	a := j.Arena
	buffers, again := a.Counts().Allocs-a.Counts().Frees, a.Serial == s.arena
	// A calm is long enough to have replaced every live buffer.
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
	case j.Size() <= pages.UsualPageSize: // one page, also for what rounding adds
		largest = maxStep
	case j.Regrowing:
		largest = max(largest, RegrownPageSize)
	case s.doublings == 0 && j.Size() > max(backed.Size()/hugeParts, maxStep):
		largest /= 2
	default:
		largest = min(largest, max(maxStep, pages.RoundUp(j.Size()/pagesInBuffer, unit)))
	}
	if a.OwnsPagesOf != nil { // what it strands counts against its own limit
		largest = min(largest, pages.LargestFor(a.Account, a.Account.Bytes()))
	}
	return largest
}
