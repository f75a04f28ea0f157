package place

import (
	"github.com/gpumem/gpumem/internal/arena"
	"github.com/gpumem/gpumem/internal/pages"
)

// An extension is a way to serve a job in one piece, by adding pages.
type extension struct {
	// fit is where the job lies. If it is empty, the job uses no free memory and can go
	// to any vacant units, so only the length of growth counts.
	fit    stretch
	growth pages.Run
}

// unitsToAdd returns the growth for a job that lacks so many bytes.
func (j *Job) unitsToAdd(lack int64) int {
	return pages.UnitsFor(pages.RoundUp(max(lack, 0), max(j.Step, unit)))
}

// extension returns the way with the least growth: new pages that lengthen a free
// stretch, or that join two.
func (r *Region) extension(j *Job) (best extension) {
	best.growth.End = j.unitsToAdd(j.Size())
	consider := func(at int) {
		vacant := r.Range.VacantFrom(at)
		if vacant == 0 {
			return
		}
		start := j.aligned(position(at) - r.free.below(at))
		fit := stretch{start, start + j.Size()}
		n := j.unitsToAdd(fit.end - position(at))
		if next := at + vacant; n > vacant && r.Range.Backed.Has(next) && fit.end <= position(next)+r.free.above(next) {
			n = vacant
		}
		if least := best.growth.Len(); n <= vacant && (n < least || n == least && best.fit.size() == 0) {
			best = extension{fit, pages.Run{Start: at, End: at + n}}
		}
	}
	for _, run := range r.free.runs {
		consider(run.End)
	}
	for _, place := range r.free.places {
		if place.end%unit == 0 {
			consider(place.inner().End)
		}
	}
	return best
}

func (r *Region) growInPlace(j *Job, e extension) (_ arena.Ref, err error) {
	if j.Source == nil {
		return 0, ErrMustGrow
	}
	if e.fit.size() == 0 {
		if e.growth, err = r.Range.Vacancy(e.growth.Len()); err != nil {
			return 0, err
		}
		start := position(e.growth.Start)
		e.fit = stretch{start, start + j.Size()}
	}
	return r.contiguous(j, e.fit, e.growth)
}

// back gives new pages to a run. They end where the run does, so when the buffer that
// they were made for is freed, they are free too.
func (r *Region) back(j *Job, run pages.Run) ([]pages.Binding, error) {
	if run.Len() == 0 {
		return nil, nil
	}
	return r.Range.Back([]pages.Run{run}, r.sizer.largestPage(j), j.Source)
}

// A pageSizer chooses how large new pages may be.
//
// What is made for a huge buffer is soon cut up for others. While a program starts,
// some of those stay for good, such as an optimizer's state, and the gaps between them
// strand less in small pages. A program that has run for a while and then grows has met
// a larger input, and will stitch these pages again for the next one, which is quicker
// if they are large. So they start small, and double with each growth after a calm.
type pageSizer struct {
	doublings int
	// The arena that grew last, and how many frees it had seen by then.
	arena uint64
	frees int64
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
)

// afterCalm reports whether the arena has gone without growth for long enough to have
// replaced every live buffer.
func (s *pageSizer) afterCalm(a *arena.Arena) bool {
	return a.Serial == s.arena && a.Frees-s.frees > a.Allocs-a.Frees+leastCalmFrees
}

// largestPage notes a growth, and returns the size of its largest page.
func (s *pageSizer) largestPage(j *Job) int64 {
	a := j.Arena
	if s.afterCalm(a) && firstHugePage<<s.doublings < pages.MaxPageSize {
		s.doublings++
	}
	s.arena, s.frees = a.Serial, a.Frees

	largest := int64(firstPage)
	if j.Size() >= hugeBuffer {
		largest = firstHugePage
	}
	largest = min(largest<<s.doublings, max(midPage, pages.RoundUp(j.Size()/pagesInBuffer, unit)))
	if a.OwnsPagesOf != nil { // what it strands counts against its own limit
		largest = min(largest, pages.LargestFor(a.Account, a.Account.Bytes))
	}
	return largest
}
