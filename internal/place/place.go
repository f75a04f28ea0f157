// Package place decides where in a range a request goes when its arena has no
// block for it. In order of preference: a run of memory that is already there;
// scattered pages that are, stitched together; and only then new pages.
//
// The caller holds the heap's lock and the arena's.
package place

import (
	"errors"

	"github.com/gpumem/gpumem/internal/arena"
	"github.com/gpumem/gpumem/internal/blocks"
	"github.com/gpumem/gpumem/internal/pages"
	"github.com/gpumem/gpumem/segments"
)

// ErrMustGrow means that the request needs new pages and was allowed none.
var ErrMustGrow = errors.New("no room without growth")

// Region is a range and the mappings over it.
type Region struct {
	Mappings

	// These are reused from miss to miss.
	holes  []arena.Hole
	usable pages.Units
	runs   []pages.Run
	pieces []segments.Span
	whole  []int
}

// Job is a request and the means that it may use.
type Job struct {
	arena.Request
	Arena *arena.Arena
	// Grain is the size in which the arena owns memory: a unit or a page.
	Grain int64
	// Source gives new pages. If it is nil there is no growth.
	Source pages.Source
	// Tight asks for as little memory as possible, even if that takes more driver calls.
	Tight bool
	// OwnOnly leaves unowned memory alone.
	OwnOnly bool
}

func (j Job) units() int { return int(pages.RoundUp(j.Size(), j.Grain) / pages.UnitSize) }

// align returns the units that the job's start should be a multiple of. A buffer
// of whole pages is put on whole pages, or its hole could not all be stitched.
func (j Job) align() int {
	if j.Grain == pages.PageSize || j.units()%pages.UnitsPerPage == 0 && !j.Tight {
		return pages.UnitsPerPage
	}
	return 1
}

// Place serves a job, or leaves the arena as it was.
func (r *Region) Place(j Job) (arena.Ref, error) {
	n := j.units()
	// Taking a unit from the other class comes second, or the two would pass it
	// back and forth for ever.
	r.survey(j)
	r.admitHoles(j.Class())
	fit, ok := r.usable.BestFit(n)
	if !ok {
		r.admitHoles(j.Class().Other())
		fit, ok = r.usable.BestFit(n)
	}
	if ok {
		if start := int(pages.RoundUp(int64(fit.Start), int64(j.align()))); start+n <= fit.End {
			fit.Start = start
		}
		return r.contiguous(j, pages.Run{Start: fit.Start, End: fit.Start + n})
	}

	// Each use of a stitched buffer is a miss, which is not worth it for a page or less.
	p := plan{growth: n}
	if n > perPage || j.Tight {
		if m, head := r.Find(r.usable, n); m != nil {
			return r.stitched(j, m, head)
		}
		p = r.plan(j)
	}
	if j.Source == nil && p.growth > 0 {
		return 0, ErrMustGrow
	}
	run, err := r.Range.Cheapest(r.usable, n, j.align())
	if p.slots() > 1 && (err != nil || p.growth < r.growth(j, run)) && (r.MakeRoom(p.slots()) || j.Tight) {
		return r.stitchAnew(j, p)
	}
	switch {
	case err != nil:
		return 0, err
	case j.Source == nil:
		return 0, ErrMustGrow
	}
	return r.contiguous(j, run)
}

// survey finds the arena's holes, and the unowned units that the job can have with
// no driver call.
func (r *Region) survey(j Job) {
	if r.usable = r.Range.Idle(r.usable); j.OwnOnly {
		clear(r.usable)
	}
	r.holes = j.Arena.Holes(r.holes[:0], j.Grain)
	if j.Grain == pages.PageSize {
		r.usable.KeepWholeSlots()
	}
}

// admitHoles makes the arena's own holes of a class usable.
func (r *Region) admitHoles(class blocks.Class) {
	for _, h := range r.holes {
		if h.Class == class {
			r.usable.Add(r.Range.Run(h.Span))
		}
	}
}

// growth returns how many units of new pages a run needs.
func (r *Region) growth(j Job, run pages.Run) (n int) {
	for slot := run.Start / pages.UnitsPerPage; slot*pages.UnitsPerPage < run.End; slot++ {
		part := pages.SlotRun(slot).Overlap(run)
		n += j.rounded(part.Len() - r.Range.Backed.Count(part))
	}
	return n
}

// rounded returns how many units are added when the job needs n more.
func (j Job) rounded(n int) int {
	if j.Tight {
		return n
	}
	return int(pages.RoundUp(int64(n), pages.UnitsPerPage))
}

func (r *Region) contiguous(j Job, run pages.Run) (arena.Ref, error) {
	r.runs = append(r.runs[:0], run)
	if err := r.admit(j); err != nil {
		return 0, err
	}
	if r.Range.Backed.Count(run) < run.Len() {
		if _, err := r.Range.Back(r.runs, j.Tight, j.Source); err != nil {
			return 0, err
		}
	}
	r.acquire(j, j.Class())
	return j.Arena.Serve(j.Request), nil
}

// admit checks that the job's pool may own runs.
func (r *Region) admit(j Job) error {
	if j.Arena.Account.Limit == 0 || j.Arena.SharesPages {
		return nil
	}
	units := 0
	for _, run := range r.runs {
		units += run.Len() - r.Range.Owned.Count(run)
	}
	if units == 0 {
		return nil
	}
	return j.Arena.Account.Admit(int64(units) * pages.UnitSize)
}

// acquire makes all of runs the arena's free memory of a class, and reports
// whether that took any change.
func (r *Region) acquire(j Job, class blocks.Class) (changed bool) {
	type gain struct {
		run   pages.Run
		stamp uint64
	}
	gains := make([]gain, 0, 8)
	for _, run := range r.runs {
		at := run.Start
		for owned := range r.Range.Owned.RunsIn(run) {
			gains, at = append(gains, gain{run: pages.Run{Start: at, End: owned.Start}}), owned.End
		}
		gains = append(gains, gain{run: pages.Run{Start: at, End: run.End}})
	}
	for _, h := range r.holes {
		if h.Class == class {
			continue
		}
		whole := r.Range.Run(h.Span)
		for _, run := range r.runs {
			if part := whole.Overlap(run); part.Len() > 0 {
				h.Span = r.Range.Span(part)
				j.Arena.Cut(h)
				gains = append(gains, gain{part, h.Stamp})
			}
		}
	}
	for _, g := range gains {
		if g.run.Len() > 0 {
			r.Range.Owned.Add(g.run)
			j.Arena.Adopt(r.Range.Span(g.run), class, g.stamp)
			changed = true
		}
	}
	return changed
}
