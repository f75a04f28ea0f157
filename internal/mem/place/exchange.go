package place

import (
	"slices"

	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/internal/stream/timeline"
)

// An Exchanger is what the heap provides so that large free pages can be exchanged for small ones.
//
// Large pages that were made while there was plenty of room strand too much memory once there is
// little. A new stitched mapping calls the driver anyway, so that is when the free pages that go
// into it are replaced with pages of one unit. The exchange never waits for the device, and a
// workload that repeats soon needs no more exchanges.
type Exchanger interface {
	// NearlyFull reports whether memory is short enough to exchange pages, given the bytes of the
	// pages that are idle.
	NearlyFull(idle int64) bool
	// Evict unmaps pages from the range and from all mappings, and returns them to the job's Source.
	Evict([]pages.Binding)
}

func isFine(b pages.Binding) bool { return b.Page.Size == unit }

// mayExchange reports whether the job may replace free pages. That takes a source of new pages. It
// is ruled out if a graph may use the free memory, though a tight job disregards anchoring graphs.
func (r *Region) mayExchange(j *Job) bool {
	return j.Exchanger != nil && j.Source != nil && !r.Permanent.Load() && (j.Tight || !j.Arena.Anchored())
}

// exchangeable returns the plan's large pages whose work has finished, if memory is short enough to
// exchange them.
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

// finished returns the pages within a set of free units that no unfinished work may use. It removes
// the busy units from the set. If short is true, it records a context event for work that only a
// wait for the whole device could show to have finished.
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

// exchange replaces large free pages with pages of one unit. If the new pages cannot be made, the
// old ones are gone all the same, and their units leave the arena.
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
