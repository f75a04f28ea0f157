package place

import (
	"slices"

	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/internal/stream/timeline"
)

// An Exchanger is the heap's part in exchanging pages.
//
// Pages that were made while there was plenty of room strand too much once there is
// little. A new mapping calls the driver anyway, so it is the time to exchange the free
// pages that go into it for small ones. That never waits for the device, and a workload
// that repeats soon stops doing it.
type Exchanger interface {
	// NearlyFull reports whether memory is that short, with so many bytes of pages idle.
	NearlyFull(idle int64) bool
	// Evict takes pages out of the range and all mappings, and gives them to the source.
	Evict([]pages.Binding)
}

func isFine(b pages.Binding) bool { return b.Page.Size == unit }

// mayExchange reports whether the job may replace free pages. That takes a source of new ones, and
// no graph that may use even free memory.
func (r *Region) mayExchange(j *Job) bool {
	return j.Exchanger != nil && j.Source != nil && !r.Permanent.Load() && (j.Tight || !j.Arena.Anchored())
}

// exchangeable returns the plan's pages that should be exchanged, and can be now.
func (r *Region) exchangeable(j *Job, p plan) []pages.Binding {
	if !r.mayExchange(j) {
		return nil
	}
	var units pages.Units
	for _, run := range p.whole {
		units.Add(run)
	}
	if units.Within(r.Range.Fine(), nil).Len() == units.Len() || !j.Exchanger.NearlyFull(p.left) {
		return nil
	}
	return slices.DeleteFunc(r.finished(j, units, true), isFine)
}

// finished returns the pages that lie in some free units, and that no
// unfinished work may use. It removes the busy units from the set. If memory is short, it asks for
// the end of work that would not be seen to end otherwise.
func (r *Region) finished(j *Job, units pages.Units, short bool) []pages.Binding {
	unfinished := timeline.Poller{} // so that the driver is asked about few of the holes
	for i, hole := range r.free.holes {
		run := r.free.places[i].inner()
		if run.Len() <= 0 || units.Count(run) == 0 {
			continue
		}
		past := j.Arena.After(hole)
		if short && past.NeedsWholeDevice() {
			_ = past.Insist() // if this fails, the pages stay as they are
		}
		if unfinished.Busy(past) {
			units.Remove(run)
		}
	}
	return r.Range.Bindings(units)
}

// exchange puts pages of one unit in the place of free ones. If that fails, the memory
// is gone, from the arena too.
func (r *Region) exchange(j *Job, large []pages.Binding) error {
	units := pages.Covered(large)
	j.Exchanger.Evict(large)
	_, err := r.Range.Back(slices.Collect(units.Runs()), unit, j.Source)
	if err != nil {
		r.cutOut(j, units)
	}
	return err
}

// cutOut takes free units that have lost their pages out of the job's arena.
func (r *Region) cutOut(j *Job, units pages.Units) {
	for i, hole := range r.free.holes {
		for gone := range units.RunsIn(r.free.places[i].inner()) {
			hole.Span = r.Range.Span(gone)
			j.Arena.Cut(hole)
			r.Range.Disown(gone)
		}
	}
}
